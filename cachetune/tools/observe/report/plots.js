"use strict";
// Each function here gives a Plotly figure. Axes are numeric with labels attached, so that no name
// is taken for a number or a date, and every label passes through `literal`.

const BLUE = "#2166ac", ORANGE = "#e08214", RED = "#b2182b";
const MAX_TICKS = 24, MAX_CELL_LABELS = 200, SLOWEST_COLOR = 2;

const literal = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const clipped = (text, length) => text.length > length ? text.slice(0, length - 1) + "…" : text;
const digits = value => value >= 1000 ? value.toFixed(0) : value.toPrecision(3);
const duration = ms => ms == null ? "" : ms < 1 ? `${digits(ms * 1000)} µs`
  : ms < 1000 ? `${digits(ms)} ms` : `${digits(ms / 1000)} s`;
const times = ratio => ratio == null ? "" : `${ratio.toFixed(2)}×`;
const hover = (...lines) => lines.map(line => literal(clipped(line, 160))).join("<br>");
const slowdown = (key, trial) => trial?.ms && key.ms ? trial.ms / key.ms : null;

function labelledAxis(labels, extra = {}, length = 44) {
  const step = Math.ceil(labels.length / MAX_TICKS);
  const tickvals = [...labels.keys()].filter(place => place % step === 0);
  const ticktext = tickvals.map(place => literal(clipped(labels[place], length)));
  return {tickvals, ticktext, automargin: true, showgrid: false, zeroline: false, ...extra};
}

// Values alone, for labels of the form "NAME=VALUE, NAME=VALUE" that all have the same names.
function abbreviated(labels) {
  const pairs = labels.map(label => label.split(", ").map(term => term.split(/=(.*)/s)));
  const names = new Set(pairs.map(terms => terms.map(term => term[0]).join(" · ")));
  if (names.size > 1 || pairs.flat().some(term => term.length < 2)) return {labels, title: {}};
  return {
    labels: pairs.map(terms => terms.map(term => term[1]).join(" · ")), names: [...names][0],
    title: {text: literal(clipped([...names][0], 90)), font: {size: 11}},
  };
}

function configLabels(kernel, configs) {
  const term = (parameter, config) => `${parameter.name}=${parameter.values[parameter.places[config]]}`;
  return configs.map(config => kernel.parameters.map(p => term(p, config)).join(", ") || kernel.configs[config]);
}

// `cells[row][column]` is {ratio, label, hover}, or null where nothing was timed.
function ratioMap(cells) {
  const each = pick => cells.map(row => row.map(cell => cell ? pick(cell) : null));
  return {
    type: "heatmap", z: each(cell => Math.min(cell.ratio, SLOWEST_COLOR)), zmin: 1, zmax: SLOWEST_COLOR,
    x: [...cells[0].keys()], y: [...cells.keys()], xgap: cells[0].length > 60 ? 0 : 2, ygap: 2,
    colorscale: [[0, BLUE], [0.05, "#67a9cf"], [0.2, "#d1e5f0"], [0.5, "#fddbc7"], [1, "#ef8a62"]],
    showscale: false, hoverongaps: false, hoverinfo: "text", hovertext: each(cell => cell.hover),
    text: cells.map(row => row.map(cell => cell?.label ?? "")), textfont: {size: 11},
    texttemplate: cells.flat().length <= MAX_CELL_LABELS ? "%{text}" : "",
  };
}

function timesFigure(kernel, key) {
  const ranked = key.trials.filter(trial => trial.ms).map((trial, place) => ({...trial, rank: place + 1}));
  const trace = (name, color, size, trials) => ({
    name, type: "scatter", mode: "markers", marker: {color, size, symbol: name === "winner" ? "star" : "circle"},
    x: trials.map(trial => trial.rank), y: trials.map(trial => 1000 * trial.ms),
    error_y: {
      array: trials.map(trial => 1000 * ((trial.high ?? trial.ms) - trial.ms)),
      arrayminus: trials.map(trial => 1000 * (trial.ms - (trial.low ?? trial.ms))),
      color, thickness: 1, width: ranked.length > 80 ? 0 : 3,
    },
    hoverinfo: "text",
    hovertext: trials.map(trial => hover(
      kernel.configs[trial.config], `${duration(trial.ms)}, ${times(slowdown(key, trial))} the winner`,
      `${trial.registers ?? "?"} registers, ${trial.spills ?? "?"} spills`)),
  });
  const losers = ranked.filter(trial => trial.config !== key.winner), size = ranked.length > 80 ? 4 : 8;
  const wide = ranked.at(-1).ms > 5 * ranked[0].ms;
  return {
    data: [
      trace("no spills", BLUE, size, losers.filter(trial => !trial.spills)),
      trace("spills", RED, size, losers.filter(trial => trial.spills)),
      trace("winner", ORANGE, 14, ranked.filter(trial => trial.config === key.winner)),
    ],
    layout: {
      xaxis: {title: {text: "rank"}, zeroline: false, dtick: ranked.length < 12 ? 1 : undefined},
      yaxis: {title: {text: "µs"}, type: wide ? "log" : "linear", dtick: wide ? "D2" : undefined, minorloglabels: "complete"},
    },
  };
}

function heatFigure(kernel, key, across, up) {
  const cells = up.values.map(() => across.values.map(() => null));
  for (const trial of key.trials.filter(trial => slowdown(key, trial))) {
    const ratio = slowdown(key, trial), row = cells[up.places[trial.config]], column = across.places[trial.config];
    if (!row[column] || ratio < row[column].ratio) {
      const label = (trial.config === key.winner ? "★ " : "") + duration(trial.ms);
      row[column] = {ratio, label, hover: hover(kernel.configs[trial.config], `${times(ratio)} the winner`)};
    }
  }
  const axis = parameter => labelledAxis(parameter.values, {title: {text: literal(parameter.name)}}, 16);
  return {data: [ratioMap(cells)], layout: {xaxis: axis(across), yaxis: axis(up)}};
}

function winnersFigure(kernel) {
  const winners = [...new Set(kernel.keys.map(key => key.winner))];
  const trials = kernel.keys.map(key => new Map(key.trials.map(trial => [trial.config, trial])));
  const cells = winners.map(config => kernel.keys.map((key, column) => {
    const won = config === key.winner, trial = trials[column].get(config), ratio = won ? 1 : slowdown(key, trial);
    return ratio && {
      ratio, label: won ? "★" : times(ratio), hover: hover(key.label, kernel.configs[config], duration(trial?.ms)),
    };
  }));
  const keys = abbreviated(kernel.keys.map(key => key.label)), configs = abbreviated(configLabels(kernel, winners));
  const xaxis = labelledAxis(keys.labels, {tickfont: {size: 11}}, 60);
  xaxis.ticktext = xaxis.ticktext.map(text => text.replaceAll(" · ", "<br>"));
  return {
    data: [ratioMap(cells)], rows: winners.length, rowNames: configs.names, columnNames: keys.names,
    layout: {xaxis, yaxis: labelledAxis(configs.labels, {autorange: "reversed", tickfont: {size: 11}})},
  };
}

// `rows` have a label, compile_seconds and timing_seconds.
function costFigure(rows) {
  const bars = (name, color, field) => ({
    name, type: "bar", orientation: "h", marker: {color}, y: [...rows.keys()], x: rows.map(row => row[field]),
    hoverinfo: "text", hovertext: rows.map(row => hover(row.label, `${name}: ${duration(1000 * row[field])}`)),
  });
  const {labels, title} = abbreviated(rows.map(row => row.label));
  return {
    data: [bars("compiling", BLUE, "compile_seconds"), bars("timing", ORANGE, "timing_seconds")],
    layout: {
      barmode: "stack", xaxis: {title: {text: "seconds"}, rangemode: "nonnegative"},
      yaxis: labelledAxis(labels, {title, autorange: "reversed"}),
    },
  };
}

function draw(target, {data, layout}, height = 280) {
  const shared = {
    height, margin: {t: 28, r: 8, b: 40, l: 56}, font: {family: "system-ui, sans-serif", size: 12},
    legend: {orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal"}, hoverlabel: {align: "left"},
  };
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
  target.style.height = `${height}px`;
  Plotly.react(target, data, {...shared, ...layout}, {responsive: true, displaylogo: false, modeBarButtons});
}
