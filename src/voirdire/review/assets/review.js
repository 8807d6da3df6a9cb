// Longer than a double click, whose second press would otherwise decide the next question.
const CLICK_LOCK_MS = 500;

const token = new URLSearchParams(location.search).get("token");
const $ = (id) => document.getElementById(id);
const buildUrl = (path, query) => `${path}?${new URLSearchParams({ token, ...query })}`;
const formatChoice = (choice) => choice.replaceAll("_", " ");
const formatVerdict = (verdict) => (verdict === null ? "" : `The machine said: ${formatChoice(verdict).replace(/\.$/, "")}.`);

const notes = new Map(); // by question id, so that a skip or an undo loses none
let state = null;
let isRequestPending = false;
let clickLockTimer = null;

async function sendRequest(url, body) {
  // A key pressed while the next question is loading must not decide it unseen.
  if (isRequestPending) return;
  isRequestPending = true;
  try {
    const response = await fetch(url, body && { method: "POST", body: JSON.stringify(body) });
    if (response.ok) return renderState(await response.json());
    const message = `${body ? "Not stored. " : ""}${await response.text()}`;
    // The study may have been run again, with other questions.
    const current = body && (await fetch(buildUrl("state", getPosition())));
    if (current?.ok) renderState(await current.json());
    showError(message);
  } catch {
    showError("voirdire review has stopped. Start it again to carry on; earlier decisions are safe.");
  } finally {
    isRequestPending = false;
  }
}

function getPosition() {
  return { at: state?.question?.id ?? "" };
}

function showError(text) {
  $("error").textContent = text;
  $("error").hidden = !text;
}

function renderState(nextState) {
  const previousQuestion = JSON.stringify(state?.question);
  state = nextState;
  const { who, done, total, question, latest, blind, error } = state;
  showError(error);
  $("tally").textContent = `${done} of ${total} decided · reviewing as ${who}`;
  Object.assign(document.querySelector("progress"), { max: total, value: done });
  $("report").hidden = blind;
  $("question").hidden = $("controls").inert = !question;
  $("finished").hidden = Boolean(question);
  $("latest").inert = !latest;
  if (question && JSON.stringify(question) !== previousQuestion) renderQuestion(question);
  if (latest) renderLatest(latest);
}

function renderLatest({ choice, subject, machine, hidden, unblinded }) {
  const decision = `You chose “${formatChoice(choice)}”${subject && ` for ${subject}`}${unblinded ? " (not blind)" : ""}.`;
  $("outcome").textContent = `${decision} ${formatVerdict(machine)}`;
  $("reveal").hidden = !hidden;
}

function renderQuestion({ id, queue, subject, prompt, passages, choices, machine, blind, revealed, tie }) {
  $("about").textContent = [queue, subject].filter(Boolean).join(" · ");
  $("prompt").textContent = prompt;
  $("passages").replaceChildren(renderPassages(passages));
  $("machine").textContent = blind
    ? "This one is blind: you can reveal the machine's verdict once you have decided."
    : `${formatVerdict(machine)}${revealed ? " A decision now is marked as not blind, and does not replace a blind one in the figures." : ""}`;
  $("tie").hidden = !tie.length;
  $("votes").replaceChildren(...tie.map(({ who, choice, note }) => createElement("li", {}, `${who}: ${formatChoice(choice)}${note && ` (${note})`}`)));
  // Levels are their own keys, so that pressing 3 never means level 2.
  const areLevels = choices.every((choice) => /^(\d|10)$/.test(choice));
  $("choices").replaceChildren(...choices.map((choice, index) => {
    const key = areLevels ? choice.replace("10", "x") : String(index + 1);
    const onclick = () => sendRequest(buildUrl("decide"), { question: id, choice, note: $("note").value, tie_break: tie.length > 0 });
    return createElement("button", { onclick, ariaKeyShortcuts: key }, key !== choice && createElement("kbd", {}, key.toUpperCase()), " ", formatChoice(choice));
  }));
  $("note").value = notes.get(id) ?? "";
  $("prompt").focus({ preventScroll: true });
  scrollTo(0, 0);
  lockClicks();
}

function lockClicks() {
  const footer = document.querySelector("footer");
  footer.ariaDisabled = "true";
  clearTimeout(clickLockTimer);
  clickLockTimer = setTimeout(() => (footer.ariaDisabled = null), CLICK_LOCK_MS);
}

// `detail` counts the pointer's consecutive clicks, and is 0 for a key.
document.querySelector("footer").addEventListener("click", (event) => {
  if (event.detail > 1 || (event.detail && event.currentTarget.ariaDisabled)) event.stopPropagation();
}, { capture: true });

$("report").href = buildUrl("report");
$("note").oninput = () => notes.set(state.question.id, $("note").value);
$("skip").onclick = () => sendRequest(buildUrl("state", { after: state.question.id }));
$("reveal").onclick = () => sendRequest(buildUrl("reveal", getPosition()), { question: state.latest.id });
$("undo").onclick = () => {
  notes.set(state.latest.id, state.latest.note);
  sendRequest(buildUrl("undo"), { question: state.latest.id });
};

document.onvisibilitychange = () => document.hidden || sendRequest(buildUrl("state", getPosition()));

document.onkeydown = (event) => {
  if (event.target === $("note")) {
    if (!event.isComposing && ["Enter", "Escape"].includes(event.key)) $("prompt").focus();
    return;
  }
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const controls = [...document.querySelectorAll("[aria-keyshortcuts]")];
  const control = controls.find((node) => node.ariaKeyShortcuts === event.key.toLowerCase());
  if (!control || control.closest("[hidden], [inert]")) return;
  event.preventDefault();
  if (control === $("note")) control.focus();
  else control.click();
};

sendRequest(buildUrl("state"));
