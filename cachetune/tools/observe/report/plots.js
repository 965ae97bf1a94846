// Each function here gives a Plotly figure. Axes are numeric with labels attached, so that no name
// is taken for a number or a date, and every label passes through `literal`.

const MAX_TICKS = 16, PLOT_HEIGHT = 280;
const LABELLED_CELL = {width: 68, height: 15};

const color = name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const literal = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const hover = (...lines) => lines.flatMap(line => line.split(/(?<=[,;] )/).reduce(filled, [""]))
  .map(literal).join("<br>");

function filled(lines, term) {
  const fits = !lines.at(-1) || lines.at(-1).length + term.length <= 60;
  return fits ? [...lines.slice(0, -1), lines.at(-1) + term] : [...lines, term];
}

function parameterAxis({name, values}) {
  const step = Math.ceil(values.length / MAX_TICKS);
  const tickvals = [...values.keys()].filter(place => place % step === 0);
  const shortened = text => text.length > 24 ? `${text.slice(0, 10)}…${text.slice(-13)}` : text;
  const ticktext = tickvals.map(place => literal(shortened(values[place])));
  return {tickvals, ticktext, title: {text: literal(name)}, showgrid: false};
}

function timesFigure(entry, key) {
  const ranked = key.trials.filter(trial => trial.ms).map((trial, place) => ({...trial, rank: place + 1}));
  const trace = (name, marker, trials) => ({
    name, type: "scatter", mode: "markers", marker,
    x: trials.map(trial => trial.rank), y: trials.map(trial => 1000 * trial.ms),
    error_y: {
      array: trials.map(trial => 1000 * ((trial.high ?? trial.ms) - trial.ms)),
      arrayminus: trials.map(trial => 1000 * (trial.ms - (trial.low ?? trial.ms))),
      color: marker.color, thickness: 1, width: ranked.length > 80 ? 0 : 3,
    },
    hoverinfo: "text",
    hovertext: trials.map(trial => hover(
      entry.configs[trial.config], `${duration(trial.ms)}, ${times(slowdown(key, trial))} the winner`,
      `${counted(trial.registers ?? "?", "register")}, ${counted(trial.spills ?? "?", "spill")}`)),
  });
  const [winner, ...losers] = ranked, size = ranked.length > 80 ? 4 : 8;
  const wide = ranked.at(-1).ms > 5 * winner.ms;
  const star = {symbol: "star", size: 15, color: color(winner.spills ? "red" : "orange")};
  return {
    data: [
      trace("no spills", {color: color("blue"), size}, losers.filter(trial => !trial.spills)),
      trace("spills", {color: color("red"), size, symbol: "diamond"}, losers.filter(trial => trial.spills)),
      trace(winner.spills ? "winner, spills" : "winner", star, [winner]),
    ],
    xaxis: {title: {text: "rank"}, dtick: ranked.length < 12 ? 1 : undefined},
    yaxis: {title: {text: "µs"}, ...(wide ? {type: "log", dtick: "D2", minorloglabels: "complete"} : {})},
  };
}

// Where the cells are too small for their times, only the winner's is marked.
function heatFigure(entry, key, [across, up], width) {
  const cells = up.values.map(() => across.values.map(() => null));
  for (const trial of key.trials.filter(trial => trial.ms)) {  // the winner, and then the fastest first
    cells[up.places[trial.config]][across.places[trial.config]] ??= trial;
  }
  const each = pick => cells.map(row => row.map(trial => trial && pick(trial, trial.config === key.winner)));
  const roomy = (width - 80) / across.values.length >= LABELLED_CELL.width
    && (PLOT_HEIGHT - 80) / up.values.length >= LABELLED_CELL.height;
  const label = (trial, won) => roomy ? marked((won ? "★ " : "") + duration(trial.ms), trial)
    : won ? marked("★", trial) : "";
  const last = BAND_LIMITS.length;
  const map = {
    type: "heatmap", z: each((trial, won) => band(slowdown(key, trial), won)), zmin: 0, zmax: last,
    colorscale: [0, ...BAND_LIMITS].map((_, place) => [place / last, color(`band${place}`)]),
    showscale: false,
    x: [...across.values.keys()], y: [...up.values.keys()], xgap: roomy ? 2 : 1, ygap: roomy ? 2 : 1,
    text: each(label).map(row => row.map(text => text ?? "")), texttemplate: "%{text}", textfont: {size: 11},
    hoverongaps: false, hoverinfo: "text",
    hovertext: each(trial => hover(
      entry.configs[trial.config], `${duration(trial.ms)}, ${times(slowdown(key, trial))} the winner`)),
  };
  return {data: [map], xaxis: parameterAxis(across), yaxis: parameterAxis(up)};
}

// `rows` have a `name` for their kernel, and a time on both sides.
function changesFigure(rows) {
  const trace = (name, marker, members) => ({
    name, type: "scatter", mode: "markers", marker: {size: 8, opacity: 0.8, ...marker}, hoverinfo: "text",
    x: members.map(row => row.before.us), y: members.map(row => 100 * row.change),
    hovertext: members.map(row => hover(
      bareName(row.name), row.label, `${timeOf(row.before)} → ${timeOf(row.after)}`)),
  });
  const isChanged = row => row.kind === "changed";
  return {
    data: [
      trace("same config", {color: color("blue")}, rows.filter(row => !isChanged(row))),
      trace("another config", {color: color("orange"), symbol: "diamond"}, rows.filter(isChanged)),
    ],
    xaxis: {title: {text: "µs before"}, type: "log", dtick: "D2", minorloglabels: "complete"},
    yaxis: {title: {text: "change in time"}, ticksuffix: "%", zeroline: true, zerolinecolor: color("faint")},
  };
}

function draw(parent, {data, xaxis, yaxis}) {
  const axis = own => ({automargin: true, zeroline: false, gridcolor: color("line"), ...own});
  const layout = {
    height: PLOT_HEIGHT, margin: {t: 28, r: 8, b: 40, l: 56}, xaxis: axis(xaxis), yaxis: axis(yaxis),
    font: {family: "system-ui, sans-serif", size: 12, color: color("ink")},
    paper_bgcolor: color("card"), plot_bgcolor: color("card"),
    modebar: {bgcolor: color("card"), color: color("faint"), activecolor: color("accent")},
    legend: {orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal"},
    hoverlabel: {
      align: "left", bgcolor: color("card"), bordercolor: color("faint"), font: {color: color("ink")},
    },
  };
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
  const target = add(parent, "div", {});
  target.style.height = `${PLOT_HEIGHT}px`;
  Plotly.newPlot(target, data, layout, {responsive: true, displaylogo: false, modeBarButtons});
}
