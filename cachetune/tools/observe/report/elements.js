// The page's building blocks. Text enters the document only as text nodes.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child ?? "");
  return made;
}

const add = (parent, ...description) => parent.appendChild(element(...description));
const span = (className, ...children) => element("span", {className}, ...children);
const tag = (text, className = "") => span(`tag ${className}`, text);

// A name that may break after its underscores and dots.
const breakable = name => span("", ...name.split(/(?<=[_.])/).flatMap(part => [part, element("wbr", {})]));

function card(parent, id, title, note, ...controls) {
  const header = element("header", {}, element("h2", {}, title), span("", ...controls));
  return add(parent, "section", {id}, header, element("p", {}, note));
}

const line = (cell, contents) => element("tr", {}, ...contents.map(content => element(cell, {}, content)));

// Gives the table. Its first column is text that wraps, and the others are figures.
function table(parent, headings, rows) {
  const body = element("tbody", {});
  for (const row of rows) body.append(line("td", row));
  const made = element("table", {}, element("thead", {}, line("th", headings)), body);
  add(parent, "div", {className: "scroll"}, made);
  return made;
}

function menu(id, ariaLabel, labels, selectedIndex, choose) {
  const made = element("select", {id, ariaLabel, onchange: () => choose(made.selectedIndex)});
  for (const label of labels) add(made, "option", {}, label);
  return Object.assign(made, {selectedIndex});
}

// `all` are pairs of a value and its name.
function figures(parent, all) {
  const figure = ([value, name]) => span("", element("b", {}, value), ` ${name}`);
  add(parent, "div", {className: "figures"}, ...all.map(figure));
}

const countOf = (count, ...names) => [count, noun(count, ...names)];
const compiling = keys => sum(keys, key => key.compile_seconds);
const timing = keys => sum(keys, key => key.timing_seconds);
const cost = keys => compiling(keys) + timing(keys);

function searchFigures(keys) {
  return [
    countOf(keys.length, "key"),
    countOf(sum(keys, key => key.trials.filter(trial => trial.ms).length), "timing"),
    countOf(sum(keys, key => key.trials.filter(trial => trial.failure).length), "failure"),
    [seconds(compiling(keys)), "compiling"],
    [seconds(timing(keys)), "timing"],
  ];
}

function bar(className, share) {
  const made = span(className);
  made.style.width = `${100 * share}%`;
  return made;
}

// Each row has `cells` under the headings, and `keys`, whose cost follows them. The last line is the total.
function costTable(parent, headings, rows) {
  const longest = Math.max(...rows.map(row => cost(row.keys))) || 1;
  const amounts = keys => [compiling, timing, cost].map(measure => seconds(measure(keys)));
  const bars = keys => span(
    "bars", bar("compiling", compiling(keys) / longest), bar("timing", timing(keys) / longest));
  const swatches = [span("swatch compiling", "Compiling"), span("swatch timing", "Timing")];
  const made = table(
    parent, [...headings, ...swatches, "Total", ""],
    rows.map(({cells, keys}) => [...cells, ...amounts(keys), bars(keys)]));
  made.className = "costs";
  const total = ["Total", ...headings.slice(1).map(() => ""), ...amounts(rows.flatMap(row => row.keys)), ""];
  if (rows.length > 1) add(made, "tfoot", {}, line("td", total));
  return made;
}

const markCurrent = (made, place) => made.tBodies[0].rows[place].classList.add("current");
