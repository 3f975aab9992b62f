// The conversation, and what the buttons do. Each mode keeps its own log, turns and last input.
const views = { chat: { log: $("chat-log"), turns: [] }, complete: { log: $("complete-log"), turns: [] } };
let view = views.chat, cards = [], running = null;

const card = () => cards.find(({ id }) => id === $("model").value); // it says little until its model is ready
const canSee = () => view === views.chat && card()?.input_modalities?.includes("image");

function showError(error) {
  if (error.name === "AbortError") return;
  add(view.log, "div", "error", error.message).scrollIntoView();
  if (error.field === "key") $("settings").ariaExpanded = true;
}

function clearErrors() {
  for (const error of document.querySelectorAll(".error")) error.remove();
}

async function listModels(signal) {
  const chosen = $("model").value, { data } = await (await call("v1/models", { signal })).json();
  const option = ({ id, parent }) => new Option(parent ? `${id} (adapter)` : id, id, false, id === chosen);
  cards = data.filter(({ id, root }) => id === root);
  $("model").replaceChildren(...cards.map(option));
  clearErrors();
  refresh();
}

// The calls of the last reply that have no result yet.
function openCalls({ turns }) {
  const last = turns.findLastIndex(({ role }) => role !== "tool");
  return turns[last]?.tool_calls?.slice(turns.length - last - 1) ?? [];
}

// What the box holds, as a chat's next message.
function nextMessage() {
  const text = $("prompt").value, [call] = openCalls(view);
  const pictures = [...$("pictures").querySelectorAll("img")].map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  const content = pictures.length ? [...pictures, { type: "text", text }] : text;
  return call ? { role: "tool", tool_call_id: call.id, content } : { role: "user", content };
}

const nextInput = () => view === views.chat ? [...view.turns, nextMessage()] : $("prompt").value;
const hasInput = () => $("prompt").value.trim() || (view === views.chat && $("pictures").firstChild);

// Moves a message from the box to the log, and returns what puts it back.
function showMessage({ log, turns }, message, text, pictures) {
  const bubble = add(log, "div", "user", message.role === "tool" ? `Tool result: ${text}` : text);
  bubble.prepend(...pictures.map((button) => button.firstChild.cloneNode()));
  for (const button of pictures) button.remove();
  if ($("prompt").value === text) $("prompt").value = "";
  turns.push(message);
  return () => {
    if (turns.at(-1) !== message) return; // the chat was cleared
    turns.pop();
    bubble.remove();
    $("prompt").value = [text, $("prompt").value].filter(Boolean).join("\n");
    $("pictures").prepend(...pictures);
  };
}

async function converse(own, signal) {
  const { log } = own, input = nextInput(), text = $("prompt").value, pictures = [...$("pictures").children];
  if (openCalls(own).length > 1) return showMessage(own, input.at(-1), text, pictures);
  const started = performance.now(), response = await post(input, signal), chat = own === views.chat;
  const putBack = chat && showMessage(own, input.at(-1), text, pictures), reply = new Reply(log, started);
  own.lastInput = input;
  if (!chat) add(reply.element, "span", "prompt", text);
  log.scrollTop = log.scrollHeight;
  try {
    for await (const { choices: [choice] } of events(response)) {
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      reply.take(choice);
      if (following) log.scrollTop = log.scrollHeight;
    }
  } finally {
    reply.end();
    // A call that was cut short has no valid arguments, and an empty turn would be sent from then on.
    if (reply.ending) delete reply.message.tool_calls;
    if (chat && reply.empty) putBack();
    else if (chat && own.turns.length) own.turns.push(reply.message);
  }
}

async function send() {
  $("prompt").focus();
  if (running || !hasInput()) return;
  running = new AbortController();
  clearErrors();
  refresh();
  try {
    if (!card()?.ready) await listModels(running.signal);
    await converse(view, running.signal);
  } catch (error) {
    showError(error);
  }
  running = null;
  if (document.activeElement === $("stop")) $("prompt").focus();
  refresh();
}

function stop() {
  running?.abort();
  $("prompt").focus();
}

function clear() {
  stop();
  view.turns.length = 0;
  view.lastInput = null;
  view.log.replaceChildren();
  refresh();
}

function hideCurl() {
  $("curl").hidden = $("curl-key").hidden = true;
}

function refresh() {
  const [call] = openCalls(view), paste = canSee() ? ". You can paste an image" : "";
  $("prompt").placeholder = call ? `The result of ${call.function.name}` : `Enter sends; Shift+Enter makes a new line${paste}`;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  hideCurl();
}

// The input that Send would take now, or with an empty box the last one, under the present settings.
async function copyCurl() {
  $("curl").textContent = curlFor((!hasInput() && view.lastInput) || nextInput());
  $("curl").hidden = false;
  $("curl-key").hidden = !apiKey();
  getSelection().selectAllChildren($("curl"));
  // Only https and localhost pages have navigator.clipboard.
  const copied = await navigator.clipboard?.writeText($("curl").textContent).then(() => true, () => false);
  if (!copied && !document.execCommand("copy")) return; // it stays selected, to be copied by hand
  getSelection().removeAllRanges();
  $("copy").textContent = "Copied";
  setTimeout(() => { $("copy").textContent = "Copy as curl"; }, 1500);
}

async function paste(event) {
  const files = [...event.clipboardData.files].filter(({ type }) => type.startsWith("image/"));
  // Cells of a spreadsheet come as text and as a picture, and the text is what is meant.
  if (!files.length || event.clipboardData.types.includes("text/plain")) return;
  if (!card()?.ready) await listModels();
  if (!card().ready) throw new Error("The model is not ready. Paste the image again when it has loaded.");
  if (!canSee()) throw new Error(view === views.chat ? "This model cannot see images." : "Only a chat takes images.");
  for (const file of files) {
    const button = Object.assign(add($("pictures"), "button", ""), { type: "button", title: "Remove this image" });
    const image = Object.assign(add(button, "img", ""), { alt: "A pasted image" }), reader = new FileReader();
    button.onclick = () => { button.remove(); $("prompt").focus(); };
    reader.onload = () => { image.src = reader.result; };
    reader.readAsDataURL(file);
  }
}

for (const mode of $("modes").children) {
  mode.onclick = () => {
    view = views[mode.id];
    for (const each of $("modes").children) {
      each.ariaPressed = each === mode;
      views[each.id].log.hidden = each !== mode;
    }
    refresh();
  };
}
// Stop takes Send's place, so the second click of a double click must do nothing on either.
const firstClick = (action) => ({ detail }) => detail > 1 ? $("prompt").focus() : action();
$("send").onclick = firstClick(send);
$("stop").onclick = firstClick(stop);
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) { event.preventDefault(); send(); }
};
$("prompt").onpaste = (event) => { paste(event).catch(showError); };
$("prompt").onfocus = hideCurl;
$("clear").onclick = clear;
$("copy").onclick = () => copyCurl().catch(showError);
$("settings").onclick = ({ target }) => { target.ariaExpanded = target.ariaExpanded !== "true"; };
document.querySelector("aside").oninput = refresh;
$("key").onchange = () => listModels().catch((error) => { clearErrors(); showError(error); });
refresh();
listModels().catch(showError);
