// The view of one kernel.

function showEntries(parent, {kernel, entry}) {
  const rows = kernel.entries.map(each => {
    const name = link(fieldsOf({kernel, entry: each}), each.label || each.id);
    const described = span("", name, each.superseded ? tag("superseded") : "");
    return {cells: [described, each.keys.length], keys: each.keys};
  });
  const note = "What sets each apart. The panels below show the marked one.";
  const section = card(parent, "entries", "Entries", note);
  markCurrent(costTable(section, ["Entry", "Keys"], rows), kernel.entries.indexOf(entry));
}

function showTrimmed(parent, {trimmed}) {
  const {configs, tried, keys, within, worst, saved_seconds, compile_seconds, is_smallest} = trimmed;
  const note = `The fewest configs that stay within ${percent(within)} of the best on every key of the ` +
    "current source, as from cachetune table trim." +
    (is_smallest ? "" : " A shorter list may exist: there were too many to try.");
  const section = card(parent, "trimmed", "Trimmed list", note);
  figures(section, [
    [configs.length, `of ${counted(tried, "config")}`],
    [percent(worst), `slower at most, on ${counted(keys, "key")}`],
    [seconds(saved_seconds), `saved of ${seconds(compile_seconds)} of compiles, summed over all cores`],
  ]);
  add(section, "pre", {}, ["configs = [", ...configs.map(code => `    ${code},`), "]"].join("\n"));
}

function showNeverWinning(parent, {never, searches}) {
  const stored = counted(searches, "stored search", "stored searches");
  const note = never.length ? `These have not won in this source's ${stored}, on any GPU or dtype.`
    : "Every config has won.";
  const section = card(parent, "never", "Configs that never win", note);
  if (never.length) {
    table(section, ["Config", "Closest to a win", "Searches", "Failed in", "Compile"], never.map(
      row => [row.config, times(row.closest), row.searches, row.failures, duration(row.compile_ms || null)]));
  }
}

function showKernel(parent, choice) {
  const {kernel, entry, key} = choice;
  add(parent, "h1", {}, breakable(kernel.name));
  const module = kernel.qualified === kernel.name ? "" : kernel.origin;
  add(parent, "p", {id: "setting"}, [module, kernel.shared].filter(Boolean).join("; "));
  const configs = new Set(kernel.entries.flatMap(each => each.configs));
  figures(parent, [countOf(configs.size, "config"), ...searchFigures(keysOf(kernel))]);
  if (kernel.entries.length > 1) showEntries(parent, choice);
  showPicker(parent, choice);
  if (key.ms) showPlots(parent, choice);
  if (entry.keys.length > 1) {
    const across = add(parent, "div", {className: "across"});
    showWinners(across, choice);
    showKeyCosts(across, choice);
  }
  if (choice.before) showKernelChanges(parent, choice);
  showTrials(parent, choice);
  if (kernel.trimmed) showTrimmed(parent, kernel);
  showNeverWinning(parent, entry);
}
