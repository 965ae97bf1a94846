// The views. Only the one on show is built, and text enters the document only as text nodes.

const {kernels, plain} = JSON.parse(document.getElementById("data").textContent);
const main = document.querySelector("main"), nav = document.querySelector("nav");
const COSTLIEST = 15;

const sum = (rows, pick) => rows.reduce((total, row) => total + pick(row), 0);
const setting = kernel => [kernel.gpu, kernel.dtypes, kernel.options].filter(Boolean).join(" · ");
const rowsHeight = count => Math.min(560, Math.max(200, 100 + 25 * count));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child ?? "");
  return made;
}

const add = (parent, ...description) => parent.appendChild(element(...description));

function clear(parent) {
  for (const plot of parent.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
  parent.replaceChildren();
}

// Gives the card's body.
function card(parent, id, title, note, ...controls) {
  const header = element("header", {}, element("h2", {}, title), element("span", {}, ...controls));
  return add(add(parent, "section", {id}, header, element("p", {}, note)), "div", {});
}

function table(parent, headings, rows) {
  const line = (tag, cells) => element("tr", {}, ...cells.map(cell => element(tag, {}, cell)));
  const body = element("tbody", {});
  for (const row of rows) body.append(line("td", row));
  add(parent, "div", {className: "scroll"}, element("table", {}, element("thead", {}, line("th", headings)), body));
}

function menu(ariaLabel, labels, selectedIndex) {
  const made = element("select", {ariaLabel});
  for (const label of labels) add(made, "option", {}, clipped(label, 120));
  return Object.assign(made, {selectedIndex});
}

function figures(keys, ...others) {
  const all = [
    ...others, [keys.length, "keys"],
    [sum(keys, key => key.trials.filter(trial => trial.ms).length), "timings"],
    [sum(keys, key => key.trials.filter(trial => trial.failure).length), "failures"],
    [duration(1000 * sum(keys, key => key.compile_seconds)), "compiling"],
    [duration(1000 * sum(keys, key => key.timing_seconds)), "timing"],
  ];
  const figure = ([value, name]) => element("span", {}, element("b", {}, value), ` ${name}`);
  add(main, "div", {className: "figures"}, ...all.map(figure));
}

function showOverview() {
  add(main, "h1", {}, "All kernels");
  if (kernels.length) showTuned();
  if (plain.length) {
    table(
      card(main, "plain", "Plain kernels", "These have no tuner, and a binary for each kind of call."),
      ["Kernel", "Target", "Binaries", "Compiling"],
      plain.map(row => [row.name, row.target, row.binaries, duration(row.compile_ms)]));
  }
}

function showTuned() {
  figures(kernels.flatMap(kernel => kernel.keys), [new Set(kernels.map(kernel => kernel.name)).size, "kernels"]);
  const rows = kernels.map((kernel, number) => ({
    kernel, number, label: kernel.name,
    compile_seconds: sum(kernel.keys, key => key.compile_seconds),
    timing_seconds: sum(kernel.keys, key => key.timing_seconds),
  })).sort((a, b) => b.compile_seconds + b.timing_seconds - a.compile_seconds - a.timing_seconds);
  const top = rows.slice(0, COSTLIEST);
  const cost = card(main, "cost", "Cost of tuning", "The kernels whose searches took longest.");
  draw(cost, costFigure(top), rowsHeight(top.length));
  table(
    card(main, "kernels", "Kernels", "A kernel has one row for each GPU, set of dtypes and version of its source."),
    ["Kernel", "GPU", "Keys", "Configs", "Never win", "Compiling", "Timing"],
    rows.map(({kernel, number, compile_seconds, timing_seconds}) => [
      element("a", {href: `#${number}`, title: setting(kernel)}, kernel.name), kernel.gpu, kernel.keys.length,
      kernel.configs.length, kernel.never.length, duration(1000 * compile_seconds), duration(1000 * timing_seconds),
    ]));
}

// `axes` holds the chosen parameters, which outlast a change of key.
function showHeatMap(parent, kernel, key, axes) {
  const names = kernel.parameters.map(parameter => parameter.name);
  const [across, up] = [menu("Across", names, axes[0]), menu("Up", names, axes[1])];
  const body = card(parent, "heat", "Heat map", "The best time for each pair of values.", across, " × ", up);
  across.onchange = up.onchange = () => {
    axes.splice(0, 2, across.selectedIndex, up.selectedIndex);
    draw(body, heatFigure(kernel, key, ...axes.map(axis => kernel.parameters[axis])));
  };
  across.onchange();
}

function showKey(plots, tables, kernel, key, axes) {
  [plots, tables].forEach(clear);
  if (key.ms) {
    const note = "Median time, with bars from the 20th to the 80th percentile.";
    const body = card(plots, "times", "Every config", note);
    if (kernel.parameters.length) showHeatMap(plots, kernel, key, axes);
    draw(body, timesFigure(kernel, key));
  }
  const failed = key.trials.filter(trial => trial.failure);
  table(
    card(tables, "configs", "Configs", `For ${key.label}, winner first. The id selects a config in cachetune inspect.`),
    ["Config", "Time", "Spread", "Slowdown", "Samples", "Registers", "Spills", "Shared bytes", "Compile", "Id"],
    key.trials.filter(trial => !trial.failure).map(trial => [
      kernel.configs[trial.config], duration(trial.ms) || "not timed",
      trial.low == null ? "" : `${duration(trial.low)} – ${duration(trial.high)}`, times(slowdown(key, trial)),
      trial.samples, trial.registers, trial.spills, trial.shared, duration(trial.compile_ms), trial.id,
    ]));
  if (failed.length) {
    table(card(tables, "failures", "Failures", `For ${key.label}.`), ["Config", "Kind", "Reason"],
      failed.map(trial => [kernel.configs[trial.config], ...trial.failure]));
  }
}

function showAcrossKeys(parent, kernel) {
  const figure = winnersFigure(kernel);
  const note = "Where each config wins (★), and how far behind it is elsewhere." +
    (figure.rowNames ? ` Rows are ${figure.rowNames}.` : "") +
    (figure.columnNames ? ` Columns are ${figure.columnNames}.` : "");
  const winners = card(parent, "winners", "Winner across shapes", note);
  const cost = card(parent, "cost", "Cost of tuning", "Waiting for compiles, against timing.");
  const height = rowsHeight(Math.max(figure.rows, Math.min(kernel.keys.length, MAX_TICKS)));
  draw(winners, figure, height);
  draw(cost, costFigure(kernel.keys), height);
}

function showNeverWinning(kernel) {
  const note = `These won none of this source's ${kernel.searches} stored searches, on any GPU or dtype. ` +
    "If those cover your shapes, delete them.";
  const body = card(main, "never", "Configs that never win", kernel.never.length ? note : "Every config has won.");
  if (kernel.never.length) {
    table(body, ["Config", "Closest to a win", "Searches", "Failed in", "Compile"], kernel.never.map(
      row => [row.config, times(row.closest), row.searches, row.failures, duration(row.compile_ms || null)]));
  }
}

function showKernel(kernel) {
  add(main, "h1", {}, kernel.name);
  const facts = [setting(kernel), kernel.toolchain, kernel.environment, `source ${kernel.source}`];
  add(main, "p", {}, facts.filter(Boolean).join(" · "));
  figures(kernel.keys, [kernel.configs.length, "configs"]);
  const keys = menu("Key", kernel.keys.map(key => key.label), 0), winner = element("span", {id: "winner"});
  add(main, "div", {className: "picker"}, keys, winner);
  const [plots, across, tables] = ["pair", "pair", ""].map(className => add(main, "div", {className}));
  const richest = [...kernel.parameters.keys()].sort(
    (a, b) => kernel.parameters[b].values.length - kernel.parameters[a].values.length);
  const axes = [richest[0], richest[1] ?? richest[0]];
  keys.onchange = () => {
    const key = kernel.keys[keys.selectedIndex];
    winner.replaceChildren(element("b", {}, `★ ${duration(key.ms)} `), kernel.configs[key.winner],
      key.provisional ? " (provisional)" : "");
    showKey(plots, tables, kernel, key, axes);
  };
  showNeverWinning(kernel);
  keys.onchange();
  showAcrossKeys(across, kernel);
}

function route() {
  const start = kernels.length > 1 || plain.length ? -1 : 0;
  const number = /^#\d+$/.test(location.hash) ? Number(location.hash.slice(1)) : start;
  [...nav.children].forEach((link, place) => link.ariaCurrent = place === number ? "page" : null);
  clear(main);
  scrollTo(0, 0);
  if (kernels[number]) showKernel(kernels[number]);
  else showOverview();
}

kernels.forEach((kernel, number) => add(
  nav, "a", {href: `#${number}`, title: `${kernel.name}\n${setting(kernel)}`},
  element("b", {}, kernel.name), element("small", {}, setting(kernel))));
document.getElementById("filter").oninput = ({target}) => {
  for (const link of nav.children) link.hidden = !link.title.toLowerCase().includes(target.value.toLowerCase());
};
addEventListener("hashchange", route);
route();
