// The panels of one entry's keys: the chosen key's plots and tables, and all keys side by side.

const keyLink = (choice, key) => link(fieldsOf({...choice, key}), keyLabel(choice.entry, key));

function showPicker(parent, choice) {
  const {entry, key} = choice, spills = winningTrial(key)?.spills;
  const labels = entry.keys.map(each => keyLabel(entry, each));
  const choose = place => go({...choice, key: entry.keys[place]});
  const picker = menu("key", "Key", labels, entry.keys.indexOf(key), choose);
  const winner = element(
    "span", {id: "winner"}, element("b", {}, `★ ${duration(key.ms)} `), `${entry.configs[key.winner]} `,
    spills ? tag(counted(spills, "spill"), "spills") : "", key.provisional ? tag("provisional") : "");
  add(parent, "div", {className: "picker"}, entry.keys.length > 1 ? picker : "", winner);
  const shared = entry.keys.length > 1 ? "All keys have" : "The only key is";
  if (entry.shared) add(parent, "p", {id: "shared"}, `${shared} ${entry.shared}.`);
}

function showPlots(parent, choice) {
  const {entry, key, axes} = choice;
  const pair = add(parent, "div", {className: "pair"});
  const timesNote = "Median time, with bars from the 20th to the 80th percentile.";
  const timesCard = card(pair, "times", "Every config", timesNote);
  if (entry.parameters.length) {
    const names = entry.parameters.map(parameter => parameter.name);
    const [across, up] = ["Across", "Up"].map((label, side) => menu(
      label.toLowerCase(), label, names, entry.parameters.indexOf(axes[side]),
      place => go({...choice, axes: Object.assign([...axes], {[side]: entry.parameters[place]})})));
    const heatNote = `The best time for each pair of values. ${SPILLS} marks a config that spills.`;
    const heatCard = card(pair, "heat", "Heat map", heatNote, across, " × ", up);
    draw(heatCard, heatFigure(entry, key, axes, heatCard.clientWidth));
  }
  draw(timesCard, timesFigure(entry, key));
}

function showTrials(parent, {entry, key}) {
  const subject = `For ${keyLabel(entry, key)}`;
  const spread = trial => trial.low == null ? ""
    : span("spread", span("", `${duration(trial.low)} –`), " ", span("", duration(trial.high)));
  const note = `${subject}, winner first. The id selects a config in cachetune inspect.`;
  table(
    card(parent, "configs", "Configs", note),
    ["Config", "Time", "Ratio", "Spills", "Registers", "Shared bytes", "Spread", "Samples", "Compile", "Id"],
    key.trials.filter(trial => !trial.failure).map(trial => [
      entry.configs[trial.config], duration(trial.ms) || "not timed", times(slowdown(key, trial)),
      trial.spills ? span("spills", trial.spills) : trial.spills, trial.registers, trial.shared,
      spread(trial), trial.samples, duration(trial.compile_ms), trial.id,
    ]));
  const failed = key.trials.filter(trial => trial.failure);
  if (failed.length) {
    table(card(parent, "failures", "Failures", `${subject}.`), ["Config", "Kind", "Reason"],
      failed.map(trial => [entry.configs[trial.config], ...trial.failure]));
  }
}

// One line of headings for each parameter in which the winners differ, or else one of their whole names.
function winnerHeadings(entry, winners) {
  const lines = entry.parameters
    .map(({name, values, places}) => [name, ...winners.map(config => values[places[config]])])
    .filter(([, ...values]) => new Set(values).size > 1);
  const columns = new Set(winners.map((_, place) => JSON.stringify(lines.map(each => each[place + 1]))));
  const tellsApart = lines.length && columns.size === winners.length;
  return tellsApart ? lines : [["config", ...winners.map(config => entry.configs[config])]];
}

function legend() {
  const limits = BAND_LIMITS.slice(0, -1);
  const names = ["★ wins", ...limits.map(limit => `≤ ${limit}×`), `> ${limits.at(-1)}×`];
  const bands = names.map((name, place) => span(`band${place}`, name));
  return element("p", {className: "legend"}, ...bands, span("", `${SPILLS} spills`));
}

function winnerCell(entry, key, config) {
  const trial = key.trials.find(each => each.config === config);
  const won = config === key.winner, ratio = slowdown(key, trial);
  const title = `${entry.configs[config]}\n${duration(trial?.ms) || trial?.failure?.[0] || "not timed"}`;
  if (!won && !ratio) return element("td", {title}, trial?.failure ? "failed" : "");
  const mark = won ? "★" : span("ratio", times(ratio));
  return element("td", {title, className: `band${band(ratio, won)}`}, mark, marked("", trial));
}

function showWinners(parent, choice) {
  const {entry} = choice, wins = config => entry.keys.filter(key => key.winner === config).length;
  const winners = [...new Set(entry.keys.map(key => key.winner))].sort((a, b) => wins(b) - wins(a));
  const note = "A column for each config that wins, and how far behind it is for the other keys.";
  const section = card(parent, "winners", "Winner across shapes", note);
  const made = table(section, [], entry.keys.map(key => [keyLink(choice, key), duration(key.ms)]));
  made.tHead.replaceChildren(...winnerHeadings(entry, winners).map(([name, ...values]) => {
    const headings = line("th", [name, ...values]);
    headings.cells[0].colSpan = 2;
    return headings;
  }));
  entry.keys.forEach((key, place) => made.tBodies[0].rows[place].append(
    ...winners.map(config => winnerCell(entry, key, config))));
  markCurrent(made, entry.keys.indexOf(choice.key));
  section.append(legend());
  section.classList.toggle("crowded", made.offsetWidth > made.parentNode.clientWidth);
}

function showKeyCosts(parent, choice) {
  const {keys} = choice.entry;
  const note = "Waiting for compiles, against timing.";
  const rows = keys.map(key => ({cells: [keyLink(choice, key)], keys: [key]}));
  const section = card(parent, "cost", "Cost of tuning", note);
  markCurrent(costTable(section, ["Key"], rows), keys.indexOf(choice.key));
}
