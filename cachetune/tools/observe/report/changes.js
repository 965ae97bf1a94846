// Before and after: two sources on a page of their own, and one kernel's part of them or its versions.

const KINDS = ["changed", "slower", "faster", "same", "added", "removed"];
const LEFT_OUT = "Noisy searches are left out.";

const timeOf = side => side?.us ? duration(side.us / 1000) : "";
const isComparable = row => row.change != null && !row.resized;

// The comparisons that an entry's page offers.
function comparisonsOf(kernel, entry) {
  const {before, after, kernels} = report.comparison ?? {kernels: []};
  const own = kernels.filter(each => each.name === kernel.qualified);
  const given = own.map(each => ({...each, before, after}));
  return [...given, ...kernel.versions.filter(each => each.gpu === entry.gpu)];
}

function changeFigures(parent, rows) {
  const timed = rows.filter(isComparable);
  const mean = Math.exp(sum(timed, row => Math.log1p(row.change)) / timed.length) - 1;
  const overall = [signed(mean), `in time (geometric mean of ${counted(timed.length, "key")})`];
  const named = kind => kind === "changed" ? "with another config" : kind;
  const counts = KINDS.map(kind => [rows.filter(row => row.kind === kind).length, named(kind)]);
  figures(parent, [...timed.length ? [overall] : [], ...counts.filter(([count]) => count)]);
}

function changeCell(row) {
  if (row.change == null) return row.before && row.after ? "" : tag(row.kind);
  if (row.resized) return span("", signed(row.change), element("br", {}), tag("other sizes"));
  return span(row.direction, signed(row.change));
}

function changesTable(parent, {rows}) {
  const winner = row => row.kind === "changed"
    ? span("", `${row.before.config || "default"} → `, element("b", {}, row.after.config || "default"))
    : span("faint", (row.after ?? row.before).config);
  const made = table(parent, ["Key", "Before", "After", "Change", "Winner"], rows.map(row => [
    row.label || "the only key", timeOf(row.before), timeOf(row.after), changeCell(row), winner(row),
  ]));
  made.className = "changes";
}

function showKernelChanges(parent, choice) {
  const {kernel, entry, before} = choice, all = comparisonsOf(kernel, entry);
  const choose = place => go({...choice, before: all[place]});
  const picker = menu("before", "Before", all.map(each => each.before), all.indexOf(before), choose);
  const note = `From ${before.before} to ${before.after}. ${LEFT_OUT}`;
  const section = card(parent, "changes", "Before and after", note, all.length > 1 ? picker : "");
  add(section, "p", {}, before.shared);
  changeFigures(section, before.rows);
  changesTable(section, before);
}

function showChanges(parent, fits) {
  const {before, after, kernels} = report.comparison;
  add(parent, "h1", {}, "Before and after");
  add(parent, "p", {}, `From ${before} to ${after}. ${LEFT_OUT}`);
  const shown = kernels.filter(each => fits(bareName(each.name), each.name));
  if (!shown.length) return showNoMatch(parent);
  const rows = shown.flatMap(each => each.rows.map(row => ({...row, name: each.name})));
  changeFigures(parent, rows);
  if (rows.some(isComparable)) {
    const note = "Each key that both timed on the same sizes. Above the line it has become slower.";
    draw(card(parent, "shifts", "Change in time", note), changesFigure(rows.filter(isComparable)));
  }
  const worst = each => Math.max(-1, ...each.rows.filter(isComparable).map(row => row.change));
  for (const each of shown.sort((a, b) => worst(b) - worst(a))) {
    const kernel = report.kernels.find(own => own.qualified === each.name);
    const title = kernel ? link(fieldsOf({kernel}), breakable(each.name)) : breakable(each.name);
    changesTable(card(parent, "", title, each.shared), each);
  }
}
