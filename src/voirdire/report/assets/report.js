// Items are data until someone looks at them, which keeps a page of 10,000 quick.
const [IN_PAGE, IN_DRAWER, MORE] = [5, 20, 50];
const parsed = new Map();

function loadData(id) {
  if (!parsed.has(id)) parsed.set(id, JSON.parse(document.getElementById(id).textContent));
  return parsed.get(id);
}

/** A <details> whose body is built when it is first opened. */
function createDetails(className, summary, build) {
  const details = createElement("details", { className }, createElement("summary", {}, ...summary));
  details.addEventListener("toggle", () => details.append(build()), { once: true });
  return details;
}

function renderCall(itemId, key, index) {
  const call = loadData("calls")[key];
  if (call) return createDetails("call", [`${itemId} · ${call.title}`], () => renderPassages(call.passages));
  return createElement("p", { className: "note" }, `Call ${index + 1} is not in this page. Its key in the call log: `, createElement("code", {}, key));
}

function renderItem({ id, title, tone, facts, passages, calls }) {
  const sign = createElement("span", { className: "sign", ariaHidden: "true" }, loadData("signs")[tone]);
  const summary = createElement("small", {}, facts.map((fact) => fact.join(": ")).join(" · "));
  return createDetails(`item ${tone}`, [sign, title, summary], () => {
    const terms = facts.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
    return createElement("div", {},
      terms.length && createElement("dl", { className: "facts" }, ...terms),
      passages.length && renderPassages(passages),
      calls.length && createElement("div", {}, ...calls.map((key, index) => renderCall(id, key, index))));
  });
}

function matchesQuery(item, query) {
  item.words ??= [item.title, ...item.facts.map((fact) => fact.join(": ")), ...item.passages.map((p) => p.text)].join("\n").toLowerCase();
  return item.words.includes(query);
}

function renderList(host, items, initialCount, opensFirst = false) {
  if (items.length <= 2 * initialCount) initialCount = items.length;
  const list = createElement("div");
  const search = createElement("input", { type: "search", placeholder: "Search these items", ariaLabel: "Search these items" });
  const status = createElement("span", { role: "status" });
  const more = createElement("button", { className: "more" }, "Show more");
  let matching = items;
  const extend = (count) => {
    const rows = matching.slice(list.childElementCount, list.childElementCount + count).map(renderItem);
    list.append(...rows);
    more.hidden = list.childElementCount === matching.length;
    status.textContent = `Showing ${list.childElementCount} of ${matching.length.toLocaleString("en")}`;
    return rows[0];
  };
  search.oninput = () => {
    const query = search.value.toLowerCase();
    matching = items.filter((item) => matchesQuery(item, query));
    list.replaceChildren();
    extend(initialCount);
  };
  more.onclick = () => extend(MORE).firstChild.focus();
  host.replaceChildren(createElement("div", { className: "finder", hidden: items.length <= initialCount }, search, status), list, more);
  const first = extend(initialCount);
  if (items.length === 1 || opensFirst) first.open = true;
}

function getGroupItems(node) {
  return loadData("groups")[node.dataset.group].map((index) => loadData("items")[index]);
}

const drawer = document.querySelector("dialog");
drawer.onclick = (event) => {
  if (event.target === drawer && event.offsetX < 0) drawer.close();
};
for (const figure of document.querySelectorAll("button.figure")) {
  figure.onclick = () => {
    drawer.querySelector("h2").textContent = figure.title;
    const items = getGroupItems(figure);
    const total = Number(figure.dataset.of);
    drawer.querySelector(".note").textContent = total > items.length ? `This page holds ${items.length} of the ${total.toLocaleString("en")}.` : "";
    renderList(drawer.querySelector(".items"), items, IN_DRAWER, figure.matches(".evidence"));
    drawer.showModal();
  };
}
for (const button of document.querySelectorAll(".command button")) {
  button.onclick = async () => {
    const code = button.previousElementSibling;
    getSelection().selectAllChildren(code);
    // The clipboard is unavailable over plain HTTP; the selection can still be copied by hand.
    await navigator.clipboard?.writeText(code.textContent).then(() => (button.textContent = "Copied"), () => {});
  };
}
for (const table of document.querySelectorAll(".scroll:has(tbody tr:nth-child(19))")) {
  const rowCount = table.querySelector("tbody").rows.length;
  const more = createElement("button", { className: "more" }, `Show all ${rowCount} rows`);
  more.onclick = () => (more.hidden = !table.classList.toggle("collapsed"));
  table.classList.add("collapsed");
  table.after(more);
}
// After the first paint, so that the answers never wait for the items.
setTimeout(() => {
  for (const host of document.querySelectorAll(".items[data-group]")) renderList(host, getGroupItems(host), IN_PAGE);
});
