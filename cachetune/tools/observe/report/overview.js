// The list of kernels beside every view, and the view of all kernels.

// Only a kernel that shares its name shows where it comes from.
const originOf = kernel => kernel.has_namesake ? kernel.origin : "";
const fitting = fits => report.kernels.filter(kernel => fits(kernel.name, originOf(kernel)));

function kernelLink(kernel) {
  const origin = originOf(kernel) && element("small", {}, breakable(originOf(kernel)));
  return link(fieldsOf({kernel}), element("b", {}, breakable(kernel.name)), origin);
}

function showNoMatch(parent, what = "kernel") {
  add(parent, "p", {className: "empty", role: "status"}, `No ${what} matches “${filterText().trim()}”.`);
}

function showList(nav, fits, current) {
  const kernels = fitting(fits);
  nav.replaceChildren();
  for (const kernel of kernels) {
    nav.appendChild(kernelLink(kernel)).ariaCurrent = kernel === current ? "page" : null;
  }
  if (report.kernels.length && !kernels.length) showNoMatch(nav, "tuned kernel");
}

function showTuned(parent, kernels) {
  figures(parent, [countOf(kernels.length, "kernel"), ...searchFigures(kernels.flatMap(keysOf))]);
  const rows = kernels.map(kernel => {
    const keys = keysOf(kernel), spilling = keys.filter(key => winningTrial(key)?.spills).length;
    const needed = kernel.trimmed && `${kernel.trimmed.configs.length} of ${kernel.trimmed.tried}`;
    const spills = spilling ? span("spills", spilling) : "";
    return {cells: [kernelLink(kernel), kernel.entries.length, keys.length, spills, needed], keys};
  });
  const note = "Each kernel over all its entries: one for each GPU, set of dtypes and version.";
  costTable(
    card(parent, "kernels", "Cost of tuning", note),
    ["Kernel", "Entries", "Keys", "Winners that spill", "Configs needed"],
    rows.sort((a, b) => cost(b.keys) - cost(a.keys)));
}

function showOverview(parent, fits) {
  const kernels = fitting(fits), plain = report.plain.filter(row => fits(row.name));
  const words = filterText().trim();
  add(parent, "h1", {}, words ? `Kernels that match “${words}”` : "All kernels");
  if (kernels.length) showTuned(parent, kernels);
  if (plain.length) {
    table(
      card(parent, "plain", "Plain kernels", "These have no tuner, and a binary for each kind of call."),
      ["Kernel", "Target", "Binaries", "Compiling"],
      plain.map(row => [breakable(row.name), row.target, row.binaries, duration(row.compile_ms)]));
  }
  if (!kernels.length && !plain.length) showNoMatch(parent);
}
