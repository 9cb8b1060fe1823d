// The cards of photographs that are chosen, dropped or pasted. The browser keeps them until they are removed.

const [drop, save, retry, clear] = ["drop", "save", "retry", "clear"].map((id) => document.getElementById(id));
const endpoint = new URL("api/caption", location.href);
const pasted = new WeakSet();
const waiting = [];
let reading = Promise.resolve(); // One file at a time, so that the first to come keeps a name.
let sending = 0;
let passedOver = 0;
let repeated = 0;
let heldBack = [];

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open(`captioner ${location.pathname}`);
  opening.onupgradeneeded = () => ["captions", "pictures"].forEach((name) => opening.result.createObjectStore(name));
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = reject;
});

/** What `use` asks of one of the browser's tables; undefined if the browser refuses. */
async function stored(table, use) {
  try {
    const transaction = (await database).transaction(table, "readwrite");
    const asked = use(transaction.objectStore(table));
    await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
    return asked.result;
  } catch {
    forgetful = true;
  }
}

async function read(file) {
  if (!file.size) throw new Error("the file is empty");
  if (file.size > data.upload_bytes) throw new Error(`above the limit of ${data.upload_bytes / 1e6} MB`);
  return file.arrayBuffer().catch(() => {
    throw new Error("the file cannot be read");
  });
}

/** FNV-1a, which only tells namesakes apart. Over plain HTTP a browser has no `crypto.subtle`. */
function digestOf(buffer) {
  const bytes = new Uint8Array(buffer);
  let hash = 0x811c9dc5;
  for (let n = 0; n < bytes.length; n++) hash = Math.imul(hash ^ bytes[n], 0x01000193);
  return `${bytes.length} ${hash}`;
}

async function request(body) {
  const signal = AbortSignal.timeout(1000 * data.patience_seconds);
  const silent = () => new Error(signal.aborted ? `no answer in ${data.patience_seconds} s` : "the server does not answer");
  for (;;) {
    const response = await fetch(`${endpoint}?attention=${data.attention}&preview=true`, { method: "POST", body, signal }).catch(() => {
      throw silent();
    });
    if (response.status === 503) {
      await new Promise((resume) => setTimeout(resume, 1000)); // Others are ahead of us.
      continue;
    }
    const reply = await response.json().catch(() => ({ detail: `the server answered ${response.status}` }));
    if (signal.aborted && !reply.words) throw silent();
    if (!reply.words) throw new Error(String(reply.detail).replace(/^the upload: /, ""));
    return reply;
  }
}

class Photo extends Card {
  enqueue() {
    Object.assign(this, { problem: "", clashes: false });
    waiting.push(this);
    this.draw();
  }

  async send() {
    try {
      const body = await (reading = reading.catch(() => {}).then(() => read(this.file)));
      this.digest = digestOf(body);
      if (!cards.includes(this) || this.#joinsTwin()) return;
      const { preview, width, height, words, attention, caption, confidence, needs_review, candidates, names } = await request(body);
      if (!cards.includes(this)) return;
      Object.assign(this, { caption, confidence, needs_review, candidates, names });
      // A pasted picture is in no folder, and training needs it under this name.
      this.picture = { preview, width, height, words, attention, caption, file: pasted.has(this.file) && this.file };
      const storing = stored("pictures", (table) => table.put(this.picture, this.key));
      if ((await Promise.all([storing, this.#keep()]))[0]) this.picture = null;
    } catch (error) {
      this.problem = error.message;
    }
    this.draw();
  }

  /** A photograph that comes again, perhaps within its folder, has one card, under its longer name. */
  #joinsTwin() {
    const within = (long, short) => `/${long}`.endsWith(`/${short}`);
    const others = cards.filter((card) => card !== this && card.digest);
    const twin = others.find(({ digest, image }) => digest === this.digest && (within(image, this.image) || within(this.image, image)));
    const image = twin && within(twin.image, this.image) ? twin.image : this.image;
    const isTaken = others.some((card) => card !== twin && card.image === image && (card.isCaptioned || !card.problem));
    if ((this.clashes = isTaken && twin?.image !== image)) {
      throw new Error("another photograph has this name; add a folder that holds them both");
    }
    if (!twin) return false;
    // One from an earlier visit may be another model's, so it is captioned again. Its edit stays.
    const isFresh = twin.file && !twin.problem;
    Object.assign(twin, { image, file: this.file });
    this.remove();
    if (!isFresh) twin.enqueue();
    else repeated++;
    if (twin.isCaptioned) twin.#keep();
    twin.draw();
    return true;
  }

  #keep() {
    const { key, image, digest, caption, confidence, needs_review, candidates, names } = this;
    return stored("captions", (table) => table.put({ key, image, digest, caption, confidence, needs_review, candidates, names }, key));
  }

  remove() {
    for (const list of [cards, waiting]) if (list.includes(this)) list.splice(list.indexOf(this), 1);
    this.note(null);
    if (this.isCaptioned) for (const name of ["captions", "pictures"]) stored(name, (table) => table.delete(this.key));
  }

  actions() {
    const remove = () => {
      this.remove();
      show();
    };
    return [this.problem ? button("Try again", () => tryAgain([this]), "quiet") : "", button("Remove", remove, "quiet")];
  }

  async illustrate(stage) {
    const found = this.picture ?? (await stored("pictures", (table) => table.get(this.key)));
    if (!found || !stage.isConnected) return;
    const picture = new Picture(found.preview, found.caption, found.width, found.height);
    const link = found.file && element("a", { href: URL.createObjectURL(found.file), download: this.image, className: "note" }, "Save this picture");
    if (link) this.element.querySelector("h3").after(link);
    if (found.attention) this.element.querySelector(".editing").before(sentence(found, picture));
    stage.replaceWith(picture.element);
    // The sentence has made the card taller.
    if (this.element.contains(document.activeElement)) this.element.scrollIntoView({ block: "nearest" });
  }
}

function sendMore() {
  while (waiting.length && sending < data.at_once) {
    sending++;
    waiting.shift().send().then(() => {
      sending--;
      sendMore();
      if (!sending && !results.contains(document.activeElement)) begin();
    });
  }
  show();
}

function tryAgain(failed) {
  for (const photo of failed) photo.enqueue();
  sendMore();
}

function progress() {
  const [done, failed] = [count((card) => card.isCaptioned), count((card) => card.problem)];
  const accepted = count((card) => card.isAccepted);
  [save.hidden, retry.hidden, clear.hidden] = [!done, !failed, !cards.length];
  return [
    cards.length && `${done} of ${cards.length} captioned`,
    accepted && `${accepted} accepted`,
    failed && `${failed} failed`,
    passedOver && `${passedOver} passed over as not images`,
    repeated && `${repeated} already here`,
    heldBack.length && `${heldBack.length} not added, such as “${heldBack[0]}”, which may be the browser's name for a namesake: drop those apart`,
  ];
}

/** `files` are pairs of a name and a file. A name with a "/" was found in a folder. */
function add(files, doubtful = []) {
  const alphabet = new Intl.Collator(undefined, { numeric: true });
  const failed = new Map(cards.filter((card) => card.problem && !card.clashes).map((card) => [card.image, card]));
  [repeated, heldBack] = [0, doubtful];
  for (const [image, file] of files.sort(([a], [b]) => alphabet.compare(a, b))) {
    const isImage = data.suffixes.some((suffix) => image.toLowerCase().endsWith(suffix)) && !image.includes("/.");
    if (image.includes("/") && !isImage) passedOver++;
    else if (failed.has(image) && !failed.get(image).isCaptioned) Object.assign(failed.get(image), { file }).enqueue();
    else new Photo(`photo ${Date.now()} ${String(arrivals).padStart(7, 0)}`, { image, file }).enqueue();
    failed.delete(image);
  }
  sendMore();
  if (!files.length) report("that folder is empty");
}

async function filesIn(entry) {
  const called = (method, owner) => new Promise((resolve, reject) => method.call(owner, resolve, reject));
  if (entry.isFile) return [[entry.fullPath.slice(1), await called(entry.file, entry)]];
  const reader = entry.createReader();
  const found = [];
  for (let some; (some = await called(reader.readEntries, reader)).length; ) {
    for (const child of some) found.push(await filesIn(child));
  }
  return found.flat();
}

save.onclick = () => {
  const rows = cards
    .filter((card) => card.isCaptioned)
    .sort((a, b) => a.arrival - b.arrival)
    .map((card) => {
      const caption = card.text.replace(/\s*\n\s*/g, " ").trim();
      return { image: card.image, caption, corrected: caption !== card.caption, reviewed: card.isAccepted };
    })
    .filter((row) => row.caption);
  const lines = new Blob(rows.map((row) => `${JSON.stringify(row)}\n`), { type: "application/x-ndjson" });
  if (rows.length) element("a", { href: URL.createObjectURL(lines), download: "captions.jsonl" }).click();
  // A page is never told whether a download was kept.
  report(`asked the browser to download ${rows.length}, and left out ${cards.length - rows.length}`);
};
retry.onclick = () => tryAgain(cards.filter((card) => card.problem));
clear.onclick = () => {
  if (cards.some((card) => card.edit) && !confirm("Remove every card, with your corrections?")) return;
  for (const card of [...cards]) card.remove();
  [passedOver, repeated, heldBack] = [0, 0, []];
  show();
};

for (const input of drop.querySelectorAll("input")) {
  input.onchange = () => {
    add([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
    input.value = ""; // so that the same file can be chosen again
  };
}
document.onpaste = ({ clipboardData: { files } }) => {
  // Browsers give every pasted picture this one name.
  const named = (file, n) => [file.name === "image.png" ? `pasted-${Date.now() + n}.png` : file.name, file];
  for (const file of files) pasted.add(file);
  if (files.length) add([...files].map(named));
};
document.ondragleave = () => drop.classList.remove("over");
document.ondragover = (event) => {
  event.preventDefault();
  drop.classList.add("over");
};
document.ondrop = async (event) => {
  drop.classList.remove("over");
  const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
  if (!items.length && event.target.matches("textarea")) return;
  event.preventDefault();
  if (!items.length) return report("That is not a file. Save the image first, and drop that.");
  const dropped = items.map((item) => [item.webkitGetAsEntry(), item.getAsFile()]); // only while the event lasts
  // Chromium calls the second of two namesakes "photos (1)", and never tells its real name.
  const names = new Set(dropped.map(([, file]) => file.name));
  const counter = / \(\d+\)(?=\.|$)/;
  const doubtful = [...names].filter((name) => counter.test(name) && names.has(name.replace(counter, "")));
  const found = dropped
    .filter(([, file]) => !doubtful.includes(file.name))
    .map(([entry, file]) => (entry?.isDirectory ? filesIn(entry) : [[file.name, file]]));
  await Promise.all(found).then(
    (lists) => add(lists.flat(), doubtful),
    () => report("That folder cannot be read; choose it with the link above."),
  );
};
document.getElementById("endpoint").textContent = endpoint;

for (const facts of (await stored("captions", (table) => table.getAll())) ?? []) new Photo(facts.key, facts);
begin();
