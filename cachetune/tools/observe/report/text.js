"use strict";
// Numbers and names as text.

const sum = (rows, pick) => rows.reduce((total, row) => total + pick(row), 0);
const digits = value => value >= 999.5 ? value.toFixed(0) : value.toPrecision(3);
const duration = ms => ms == null ? "" : ms < 1 ? `${digits(ms * 1000)} µs`
  : ms < 1000 ? `${digits(ms)} ms` : `${digits(ms / 1000)} s`;
const seconds = value => value ? duration(1000 * value) : "0 s";
const times = ratio => ratio == null ? "" : `${ratio.toFixed(2)}×`;
const percent = share => `${Number((100 * share).toFixed(1))}%`;
const signed = share => (share < 0 ? "−" : "+") + percent(Math.abs(share));
const noun = (count, one, many = `${one}s`) => count === 1 ? one : many;
const counted = (count, ...names) => `${count} ${noun(count, ...names)}`;
const bareName = name => name.split(".").at(-1);

const slowdown = (key, trial) => trial?.ms && key.ms ? trial.ms / key.ms : null;
const winningTrial = key => key.trials.find(trial => trial.config === key.winner);
const keyLabel = (entry, key) => key.label || entry.shared || "every call";
const keysOf = kernel => kernel.entries.flatMap(entry => entry.keys);

// A slowdown's colour is that of the first limit that it is within. The winner's is `--band0`.
const BAND_LIMITS = [1.03, 1.1, 1.3, 2, Infinity];
const band = (ratio, won) => won ? 0 : 1 + BAND_LIMITS.findIndex(limit => ratio <= limit);
const SPILLS = "†";
const marked = (text, trial) => text + (trial?.spills ? SPILLS : "");

// Gives the test of a kernel's texts: each word must fit one of them. A word with * or ? is a shell
// pattern, and any other may stand anywhere.
function matcher(filter) {
  const patterns = filter.split(/\s+/).filter(Boolean).map(word => {
    const escaped = word.replace(/[\\^$.+()[\]{}|]/g, "\\$&");
    const source = /[*?]/.test(word) ? `^${escaped.replace(/\*+/g, ".*").replaceAll("?", ".")}$` : escaped;
    return new RegExp(source, "is");
  });
  return (...texts) => patterns.every(pattern => texts.some(text => pattern.test(text)));
}
