// A reply as it streams: its tokens, its thinking, its tool calls, and each token's alternatives.
const logprobsOf = new WeakMap();

// All text reaches the page through here, as text.
function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function addSection(parent, className, title) {
  const section = Object.assign(add(parent, "details", className), { open: true });
  add(section, "summary", "", title);
  return section;
}

function scoreOf({ logprobs }) {
  if (logprobs.content) return logprobs.content[0];
  const top = Object.entries(logprobs.top_logprobs[0] ?? {}).map(([token, logprob]) => ({ token, logprob }));
  return { token: logprobs.tokens[0], logprob: logprobs.token_logprobs[0], top_logprobs: top };
}

class Reply {
  message = { role: "assistant", content: "" };
  ending = "stopped";
  count = 0;
  callSections = [];

  constructor(log, started) {
    Object.assign(this, { started, element: add(log, "div", "reply"), speed: add(log, "div", "speed") });
  }

  get empty() {
    return !this.message.content && !this.message.tool_calls;
  }

  take(choice) {
    const { reasoning, content, tool_calls = [] } = choice.delta ?? { content: choice.text }, score = scoreOf(choice);
    // Where a character takes several tokens, it shows the least likely of them.
    if (!this.score || this.shown || score?.logprob < this.score.logprob) this.score = score ?? this.score;
    this.shown = false;
    if (reasoning) {
      this.message.reasoning = (this.message.reasoning ?? "") + reasoning;
      this.addToken(this.thinking ??= addSection(this.element, "thinking", "Thinking"), reasoning);
    }
    this.message.content += content ?? "";
    this.addToken(this.element, content);
    for (const { index, id, function: { name, arguments: piece } } of tool_calls) {
      const calls = this.message.tool_calls ??= [];
      calls[index] ??= { id, type: "function", function: { name, arguments: "" } };
      calls[index].function.arguments += piece;
      this.addToken(this.callSections[index] ??= addSection(this.element, "call", `Tool call: ${name}`), piece);
    }
    if (choice.finish_reason) this.ending = choice.finish_reason === "length" ? "cut at the token limit" : "";
    this.showSpeed();
  }

  addToken(parent, text) {
    if (!text) return;
    const span = add(parent, "span", "token", text);
    span.style.setProperty("--shade", (1 - Math.exp(this.score.logprob)) ** 2);
    // Tab stops once in each part of a reply, and the arrow keys go on from there.
    span.tabIndex = parent.querySelector(":scope > .token") === span ? 0 : -1;
    span.setAttribute("aria-describedby", "alternatives");
    logprobsOf.set(span, this.score);
    this.shown = true;
  }

  showSpeed() {
    const now = performance.now(), first = this.first ??= now, count = ++this.count;
    const rate = now - first > 1 ? ` · ${((count - 1) / (now - first) * 1000).toFixed(1)} tokens/s` : "";
    this.speed.textContent = `${count} token${count > 1 ? "s" : ""}${rate} · first after ${Math.round(first - this.started)} ms`;
  }

  end() {
    if (this.ending) this.speed.append(this.count ? ` · ${this.ending}` : this.ending);
  }
}

// `shown` is the text in which a token that was chosen ended up.
function tokenName(token, shown) {
  if (!/^bytes:(\\x..)+$/.test(token)) return token.replaceAll(" ", "·").replaceAll("\n", "↵");
  return `part of ${shown?.trim() || "a character"}`;
}

function showAlternatives(target) {
  const box = $("alternatives"), score = logprobsOf.get(target);
  box.hidden = !score;
  if (!score) return;
  box.replaceChildren();
  const others = score.top_logprobs.filter(({ token }) => token !== score.token);
  for (const each of [score, ...others].sort((a, b) => b.logprob - a.logprob)) {
    const row = add(box, "div", each === score ? "chosen" : ""), share = Math.exp(each.logprob) * 100;
    row.style.setProperty("--share", `${share}%`);
    add(row, "span", "", tokenName(each.token, each === score ? target.textContent : ""));
    add(row, "span", "", share < 0.05 ? "<0.1%" : `${share.toFixed(1)}%`);
  }
  const { left, top, bottom } = [...target.getClientRects()].at(-1);
  box.style.left = `${Math.max(8, Math.min(left, innerWidth - box.offsetWidth - 8))}px`;
  box.style.top = `${bottom + box.offsetHeight + 14 < innerHeight ? bottom + 6 : top - box.offsetHeight - 6}px`;
}

function moveAmongTokens(event) {
  if (event.key === "Escape") showAlternatives(null);
  if (!logprobsOf.has(event.target)) return;
  const tokens = [...event.target.closest(".reply").querySelectorAll(".token")], at = tokens.indexOf(event.target);
  const next = tokens[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: tokens.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  next.focus();
}

document.addEventListener("pointerover", ({ target }) => showAlternatives(target));
document.addEventListener("focusin", ({ target }) => showAlternatives(target));
document.addEventListener("keydown", moveAmongTokens);
