// Draws passages for the report and the review page. Text only ever becomes text nodes.
"use strict";

const MAX_DIFF_CELLS = 9_000_000;

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

/** Where the quotes are in the text, whatever the white space, and which are nowhere. */
function locateQuotes(text, quotes) {
  const offsets = [];
  const compact = text.replace(/\S+|\s+/g, (run, at) => {
    if (!run.trim()) return "";
    for (let i = 0; i < run.length; i++) offsets.push(at + i);
    return run;
  });
  const quoted = new Uint8Array(text.length);
  const missing = quotes.filter((quote) => {
    const query = quote.replace(/\s+/g, "");
    if (!query) return false;
    const exact = text.indexOf(quote.trim());
    const loose = compact.indexOf(query);
    if (exact >= 0) quoted.fill(1, exact, exact + quote.trim().length);
    else if (loose >= 0) quoted.fill(1, offsets[loose], offsets[loose + query.length - 1] + 1);
    return loose < 0;
  });
  return { quoted, missing };
}

/** [tag, text] runs that turn `before` into `after`, by the longest common run of words. */
function diffWords(before, after) {
  const words = (text) => text.match(/[\p{L}\p{N}_]+|\s+|./gsu) ?? [];
  const [a, b] = [words(before), words(after)];
  const width = b.length + 1;
  if (a.length * width > MAX_DIFF_CELLS) return [["del", before], ["ins", after]];
  const common = new Uint16Array((a.length + 1) * width);
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      const here = i * width + j;
      common[here] = a[i] === b[j] ? common[here + width + 1] + 1 : Math.max(common[here + width], common[here + 1]);
    }
  }
  const runs = [];
  let [i, j, removed, added] = [0, 0, "", ""];
  const flush = () => {
    runs.push(["del", removed], ["ins", added]);
    removed = added = "";
  };
  while (i < a.length || j < b.length) {
    const here = i * width + j;
    if (a[i] !== b[j]) {
      if (j === b.length || (i < a.length && common[here + width] >= common[here + 1])) removed += a[i++];
      else added += b[j++];
      continue;
    }
    // A space between two changed words belongs to the change, or a rewrite would be shown as many fragments.
    if (removed && added && a[i] === " " && a[i + 1] !== b[j + 1]) {
      [removed, added] = [removed + " ", added + " "];
    } else {
      flush();
      runs.push(["", a[i]]);
    }
    i++, j++;
  }
  flush();
  return runs.filter(([, text]) => text);
}

function highlightQuotes(text, quoted, offset) {
  const nodes = [];
  for (let start = 0, end = 0; start < text.length; start = end) {
    while (end < text.length && quoted[offset + end] === quoted[offset + start]) end++;
    const part = text.slice(start, end);
    nodes.push(quoted[offset + start] ? createElement("mark", {}, part) : part);
  }
  return nodes;
}

function renderPassage({ label, text, quotes = [], before = null }) {
  const { quoted, missing } = locateQuotes(text, quotes);
  const body = createElement("pre", { dir: "auto" });
  let offset = 0;
  for (const [tag, run] of before === null ? [["", text]] : diffWords(before, text)) {
    const nodes = tag === "del" ? [run] : highlightQuotes(run, quoted, offset);
    if (tag !== "del") offset += run.length;
    body.append(...(tag ? [createElement(tag, {}, ...nodes)] : nodes));
  }
  body.normalize();
  const absent = missing.map((quote) => createElement("p", { className: "note" }, `Quoted, but not found above: “${quote}”`));
  return createElement("figure", { className: "passage" }, createElement("figcaption", {}, label), body, ...absent);
}

/** Side by side, under the task that they answer if there is one. */
function renderPassages(passages) {
  const nodes = passages.map(renderPassage);
  const task = nodes.length > 2 && /^(Task|Question|Input)$/.test(passages[0].label) && nodes.shift();
  return createElement("div", {}, task, createElement("div", { className: "passages" }, ...nodes));
}
