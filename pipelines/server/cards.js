// A card for each photograph, on which its caption is corrected and accepted.
// The script that follows this one says where the cards come from, and gives `progress`.

const [status, bar, order, hint, results, pager] = ["status", "bar", "order", "hint", "results", "pager"].map((id) =>
  document.getElementById(id),
);
const PAGE_SIZE = 20; // Only these cards are drawn, and only their pictures loaded.
const MOST_SENTENCES = 4; // so that a whole card fits a laptop's window
const MOST_NAMES = 8;
const LONGEST_CAPTION = 20000; // that `train` reads

const cards = [];
let arrivals = 0;
let pageNumber = 0;
let shown = [];
let forgetful = false; // whether the browser has refused to store something

function button(text, onclick, className = "action") {
  return element("button", { className, onclick, dir: "auto" }, text);
}

function count(test) {
  return cards.filter(test).length;
}

class Card {
  caption; // as the model or the file has it; undefined until there is one
  edit = null; // the person's `text`, whether it is `accepted`, and the caption that they had `seen`
  problem = "";
  element = null; // while it is on the page that is shown
  #editor;
  #state;

  /** `key` is where the browser keeps the edit. */
  constructor(key, facts) {
    Object.assign(this, facts, { key, arrival: arrivals++ });
    try {
      this.edit = JSON.parse(localStorage.getItem(key));
    } catch {
      forgetful = true;
    }
    cards.push(this);
  }

  get isCaptioned() {
    return this.caption !== undefined;
  }

  get text() {
    return this.edit?.text ?? this.caption;
  }

  get isAccepted() {
    return Boolean(this.edit ? this.edit.accepted : this.reviewed);
  }

  /** Every keystroke is stored at once, so that a reload loses nothing. */
  note(edit) {
    this.edit = edit;
    try {
      if (edit) localStorage.setItem(this.key, JSON.stringify(edit));
      else localStorage.removeItem(this.key);
    } catch {
      forgetful = true;
    }
    this.mark();
  }

  change(text, accepted = false) {
    this.note({ text, accepted, seen: this.edit?.seen ?? this.caption });
    report();
  }

  accept() {
    const typed = this.#editor.value;
    // A text area respells line breaks, which is no correction.
    const isSame = typed === this.caption.replace(/\r\n?/g, "\n");
    this.change((this.#editor.value = isSame ? this.caption : typed.replace(/\s+/g, " ").trim()), true);
    const at = cards.indexOf(this);
    const next = [...cards.slice(at), ...cards.slice(0, at)].find((card) => card.isCaptioned && !card.isAccepted);
    next?.visit();
  }

  visit(block = "start") {
    show(Math.floor(cards.indexOf(this) / PAGE_SIZE));
    this.#editor.focus({ preventScroll: true });
    this.#editor.setSelectionRange(LONGEST_CAPTION, LONGEST_CAPTION);
    this.element.style.scrollMarginTop = `${bar.offsetHeight + 4}px`;
    this.element.scrollIntoView({ block });
  }

  draw() {
    if (!this.element) return;
    const hadFocus = this.element.contains(document.activeElement);
    const heading = element("h3", { className: "note" }, this.image);
    this.#state = element("p", { className: "note state" });
    const parts = element("div", {}, element("header", {}, heading, ...this.actions()), this.#state);
    this.element.replaceChildren(parts);
    if (this.isCaptioned) {
      parts.append(...this.#form());
      this.element.prepend(element("div", { className: "stage note" }));
      this.illustrate(this.element.firstChild);
      if (hadFocus) this.#editor.focus({ preventScroll: true });
    }
    this.mark();
  }

  mark() {
    if (!this.element) return;
    const verdict = this.isAccepted ? "Accepted" : this.edit ? "Edited, not yet accepted" : this.needs_review && "Needs review";
    const facts = [typeof this.confidence === "number" && `Confidence ${this.confidence.toFixed(2)}`, verdict];
    const said = this.problem || (this.isCaptioned ? facts.filter(Boolean).join(" · ") : "Waiting…");
    this.#state.textContent = said;
    this.#state.classList.toggle("failed", Boolean(this.problem));
    this.element.classList.toggle("accepted", this.isAccepted);
  }

  actions() {
    return [];
  }

  #form() {
    const editor = (this.#editor = element("textarea", {
      value: this.text,
      rows: 2,
      dir: "auto",
      maxLength: LONGEST_CAPTION,
      ariaLabel: `Caption of ${this.image}`,
      placeholder: "Left out, while this is empty",
      enterKeyHint: "next",
      oninput: () => this.change(editor.value),
      onkeydown: (event) => {
        if (event.key !== "Enter" || event.isComposing) return;
        event.preventDefault();
        if (event.shiftKey) cards.slice(0, cards.indexOf(this)).findLast((card) => card.isCaptioned)?.visit();
        else if (!event.repeat) this.accept();
      },
    }));
    const write = (text, start, end) => {
      editor.setRangeText(text, start, end, "end");
      editor.focus();
      this.change(editor.value);
    };
    const insert = (name) => {
      const { value, selectionStart: start, selectionEnd: end } = editor;
      const [before, after] = [/\S/.test(value[start - 1] ?? ""), /[\p{L}\p{N}]/u.test(value[end] ?? "")];
      write(" ".repeat(before) + name + " ".repeat(after), start, end);
    };
    const seen = new Set([this.caption.toLowerCase()]);
    const isNew = (text) => !seen.has(text.toLowerCase()) && seen.add(text.toLowerCase());
    const sentences = (this.candidates ?? []).map((found) => found.caption).filter(isNew);
    const offers = {
      "Other sentences": sentences.slice(0, MOST_SENTENCES).map((text) => button(text, () => write(text, 0, editor.value.length), "offer")),
      Names: (this.names ?? []).slice(0, MOST_NAMES).map(({ name }) => button(name, () => insert(name), "offer name")),
    };
    const groups = Object.entries(offers)
      .filter(([, buttons]) => buttons.length)
      .map(([ariaLabel, buttons]) => element("div", { role: "group", ariaLabel, className: "offers" }, ...buttons));
    return [element("div", { className: "editing" }, editor, button("Accept", () => this.accept())), ...groups];
  }
}

/** Only when asked, so that no card moves from under the keys. */
function sort() {
  const rank = (card) => (card.problem ? 0 : !card.isCaptioned ? 4 : card.isAccepted ? 3 : card.needs_review ? 1 : 2);
  const doubt = (a, b) => rank(a) - rank(b) || (a.confidence ?? 1) - (b.confidence ?? 1);
  cards.sort((a, b) => (order.value === "confidence" && doubt(a, b)) || a.arrival - b.arrival);
  show(0);
}

function begin() {
  sort();
  cards.slice(0, PAGE_SIZE).find((card) => card.isCaptioned && !card.isAccepted)?.visit("nearest");
}

function show(number = pageNumber) {
  const pages = Math.max(1, Math.ceil(cards.length / PAGE_SIZE));
  pageNumber = Math.min(number, pages - 1);
  const due = cards.slice(pageNumber * PAGE_SIZE, (pageNumber + 1) * PAGE_SIZE);
  for (const card of shown.filter((card) => !due.includes(card))) {
    card.element.remove();
    card.element = null;
  }
  (shown = due).forEach((card, n) => {
    const isNew = !card.element;
    card.element ??= element("article", { className: "card" });
    // One that is in its place is not touched, and so keeps the focus.
    if (results.children[n] !== card.element) results.insertBefore(card.element, results.children[n] ?? null);
    if (isNew) card.draw();
  });
  const [back, place, forward] = pager.children;
  [back.disabled, forward.disabled, pager.hidden] = [pageNumber === 0, pageNumber === pages - 1, pages === 1];
  place.textContent = `Page ${pageNumber + 1} of ${pages}`;
  report();
}

/** `news` stands until anything else happens. */
function report(news = "") {
  const said = [...progress(), forgetful && "this browser stores nothing, so a reload would lose edits", news];
  const text = said.filter(Boolean).join(" · ");
  if (status.textContent !== text) status.textContent = text;
  order.parentElement.hidden = hint.hidden = !cards.some((card) => card.isCaptioned);
}

for (const [turn, step] of [[pager.firstElementChild, -1], [pager.lastElementChild, 1]]) {
  turn.onclick = () => {
    show(pageNumber + step);
    window.scrollTo(0, 0);
  };
}
order.onchange = sort;
window.onbeforeunload = (event) => {
  if (forgetful && cards.some((card) => card.edit)) event.preventDefault();
};
