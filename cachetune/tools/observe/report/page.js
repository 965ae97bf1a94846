// Shows the view that the address names. Only that one is built.

const report = JSON.parse(document.getElementById("data").textContent);
const main = document.querySelector("main"), nav = document.querySelector("nav");
const filter = document.getElementById("filter");
const FIELDS = ["kernel", "view", "filter"];

let shownView = null, shownKernel = null, shownWidth = innerWidth, resizing;

function notice(...children) {
  add(main, "p", {id: "notice", role: "alert"}, ...children);
}

// The kernel that the address names, if there is exactly one. Otherwise it says why not.
function addressedKernel() {
  const given = address(), name = given.get("kernel");
  if (name == null) {
    const unknown = [...given.keys()].some(field => !FIELDS.includes(field));
    if (unknown) notice("This address names no kernel.");
    const isAlone = report.kernels.length === 1 && !report.plain.length && !report.comparison;
    return isAlone && !given.size ? report.kernels[0] : null;
  }
  const found = kernelsNamed(name);
  if (found.length === 1) return found[0];
  const namesakes = found.length ? found : kernelsNamed(bareName(name.split("@")[0]));
  const offers = namesakes.flatMap(kernel => [" ", link(fieldsOf({kernel}), kernel.id)]);
  const problem = found.length ? `Several kernels are named ${name}.` : `This report has no kernel ${name}.`;
  notice(problem, offers.length ? " It has:" : "", ...offers);
  return null;
}

function showAddressed(kernel) {
  const choice = choiceIn(kernel);
  if (choice.missing.length) {
    notice(`This report has no ${choice.missing.join(" and no ")} for this kernel, and shows another.`);
  } else {  // spelt out, so that it keeps its meaning when the kernel has more entries and keys
    history.replaceState(null, "", hashOf(fieldsOf(choice)));
  }
  showKernel(main, choice);
}

function showAll(fits) {
  const wantsChanges = address().get("view") === "changes";
  const hasOnlyChanges = !report.kernels.length && !report.plain.length;
  if (wantsChanges && !report.comparison) notice("This report compares nothing: write it with --before.");
  if (report.comparison && (wantsChanges || hasOnlyChanges)) showChanges(main, fits);
  else showOverview(main, fits);
}

// Gives the function that puts the focus and the scroll bars back, once the view is built again.
function readingPlace() {
  const boxes = () => [...main.querySelectorAll("section[id] .scroll")];
  const offsets = new Map(boxes().map(box => [box.parentNode.id, [box.scrollLeft, box.scrollTop]]));
  const focused = document.activeElement.id, top = scrollY;
  return () => {
    for (const box of boxes()) box.scrollTo(...offsets.get(box.parentNode.id) ?? [0, 0]);
    document.getElementById(focused || null)?.focus({preventScroll: true});
    scrollTo(0, top);
  };
}

function show() {
  const restore = readingPlace(), fits = matcher(filterText());
  for (const plot of main.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
  main.replaceChildren();
  const kernel = addressedKernel();
  if (kernel) showAddressed(kernel);
  else showAll(fits);
  showList(nav, fits, kernel);
  nav.querySelector("[aria-current]")?.scrollIntoView({block: "nearest"});
  const view = kernel ?? address().get("view") ?? "all";
  if (view === shownView) restore();
  else scrollTo(0, 0);
  [shownView, shownKernel, shownWidth] = [view, kernel, innerWidth];
  document.title = kernel ? `${kernel.name} · cachetune report` : "cachetune report";
}

function follow() {
  filter.value = filterText();
  updateLinks();
  show();
}

filter.oninput = () => {
  setFilter(filter.value);
  if (shownKernel) showList(nav, matcher(filter.value), shownKernel);
  else show();
};
add(document.getElementById("views"), "b", {}, link({view: "all"}, "cachetune report"));
if (report.comparison) document.getElementById("views").append(link({view: "changes"}, "Before and after"));
addEventListener("hashchange", follow);
addEventListener("resize", () => {  // the width decides which cells have room for their figures
  clearTimeout(resizing);
  resizing = setTimeout(() => innerWidth === shownWidth || show(), 200);
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
follow();
