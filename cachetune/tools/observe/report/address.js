// The address, which holds everything that the reader has chosen. It names things and never counts them,
// so that it still fits a later report:
//   #kernel=MODULE.NAME&entry=ID&key.N=512&x=BLOCK&y=num_warps&before=VERSION&filter=TEXT
//   #view=changes&filter=TEXT

const VALUE_PREFIX = "key.";

const address = () => new URLSearchParams(location.hash.slice(1));
const filterText = () => address().get("filter") ?? "";
// Texts are compared as an address holds them, which has no lone surrogates.
const encoded = text => new URLSearchParams({text}).toString();
const same = (first, second) => encoded(first) === encoded(second);

function hashOf(fields, filter = filterText()) {
  const given = Object.entries({...fields, filter: filter || null}).filter(([, value]) => value != null);
  return `#${new URLSearchParams(given)}`;
}

// `fields` stay with the link, whose address follows the filter.
const link = (fields, ...children) => element("a", {fields, href: hashOf(fields)}, ...children);

function updateLinks() {
  for (const each of document.links) each.href = hashOf(each.fields);
}

function setFilter(text) {
  history.replaceState(null, "", hashOf(Object.fromEntries(address()), text));
  updateLinks();
}

// A choice has a `kernel`, and may have an `entry`, a `key`, two `axes` and a comparison as `before`.
function fieldsOf({kernel, entry, key, axes, before}) {
  const values = (key?.values ?? []).map(([name, value]) => [VALUE_PREFIX + name, value]);
  const view = {x: axes?.[0]?.name, y: axes?.[1]?.name, before: before?.id};
  return {kernel: kernel.id, entry: entry?.id, ...Object.fromEntries(values), ...view};
}

function go(choice) {
  location.hash = hashOf(fieldsOf(choice));
}

// A bare name fits every kernel that has it.
function kernelsNamed(name) {
  const exact = report.kernels.filter(kernel => same(kernel.id, name));
  return exact.length ? exact : report.kernels.filter(kernel => same(kernel.name, name));
}

function keyWith(entry, wanted) {
  const has = (key, [name, value]) => key.values.some(own => same(own[0], name) && same(own[1], value));
  return entry.keys.find(key => wanted.every(pair => has(key, pair)));
}

// The choice that the address makes within a kernel, and in `missing` what it names that is not there.
function choiceIn(kernel) {
  const given = address(), missing = [];
  const find = (field, what, all, nameOf) => {
    const found = given.has(field) ? all.find(each => same(nameOf(each), given.get(field))) : undefined;
    if (given.has(field) && !found) missing.push(`${what} ${given.get(field)}`);
    return found;
  };
  const wanted = [...given].filter(([name]) => name.startsWith(VALUE_PREFIX))
    .map(([name, value]) => [name.slice(VALUE_PREFIX.length), value]);
  const entry = find("entry", "entry", kernel.entries, each => each.id)
    ?? kernel.entries.find(each => keyWith(each, wanted)) ?? kernel.entries[0];
  const key = keyWith(entry, wanted);
  if (!key) missing.push(`key ${wanted.map(pair => pair.join("=")).join(", ")}`);
  const richest = [...entry.parameters].sort((a, b) => b.values.length - a.values.length);
  const axis = field => find(field, "parameter", entry.parameters, each => each.name);
  const axes = [axis("x") ?? richest[0], axis("y") ?? richest[1] ?? richest[0]];
  const comparisons = comparisonsOf(kernel, entry);
  const before = find("before", "earlier version", comparisons, each => each.id) ?? comparisons[0];
  return {kernel, entry, key: key ?? entry.keys[0], axes, before, missing};
}
