// Captions the photographs that are chosen, dropped or pasted, and saves them as corrected.

const [drop, status, save, hint, results] = ["drop", "status", "save", "hint", "results"].map((id) =>
  document.getElementById(id),
);
const endpoint = new URL("api/caption", location.href);
const photos = new Map(); // by name, in the order in which they came
const pasted = new WeakSet();
const waiting = [];
let sending = 0;
let pastes = 0;
let passedOver = 0;
let unsaved = false;

async function request(file) {
  if (!file.size) throw new Error("the file is empty");
  if (file.size > data.upload_bytes) throw new Error(`above the limit of ${data.upload_bytes / 1e6} MB`);
  const body = await file.arrayBuffer().catch(() => {
    throw new Error("the file cannot be read");
  });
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

class Photo {
  element = element("article", { className: "card" });
  editor = null; // once it has a caption

  constructor(name, file) {
    Object.assign(this, { name, file });
    results.append(this.element);
  }

  enqueue() {
    this.failed = false;
    this.#show("", element("p", { className: "note" }, "Waiting…"));
    waiting.push(this);
    sendMore();
  }

  async caption() {
    try {
      this.#showCaption(await request(this.file));
    } catch (error) {
      this.fail(error.message, element("button", { className: "action", onclick: () => this.enqueue() }, "Try again"));
    }
  }

  fail(cause, action = "") {
    this.failed = true;
    this.#show("", element("p", { className: "failed" }, cause), action);
  }

  #showCaption(reply) {
    const picture = new Picture(reply.preview, reply.caption, reply.width, reply.height);
    this.original = reply.caption;
    this.editor = element("textarea", { value: reply.caption, rows: 2, dir: "auto", oninput: () => (unsaved = true) });
    this.#show(
      picture.element,
      sentence(reply, picture),
      "confidence" in reply ? element("p", { className: "note" }, `Confidence ${reply.confidence.toFixed(2)}`) : "",
      directions(reply),
      // A pasted picture is in no folder, and training needs it under this name.
      pasted.has(this.file)
        ? element("p", {}, element("a", { href: URL.createObjectURL(this.file), download: this.name }, "Save this picture"))
        : "",
      element("label", { className: "note" }, "Caption to save; empty it to leave the photograph out", this.editor),
    );
  }

  #show(picture, ...parts) {
    this.element.replaceChildren(picture, element("div", {}, element("h3", { className: "note" }, this.name), ...parts));
  }
}

function sendMore() {
  while (waiting.length && sending < data.at_once) {
    sending++;
    waiting.shift().caption().then(() => {
      sending--;
      sendMore();
    });
  }
  report();
}

function report(more = "") {
  const done = [...photos.values()].filter((photo) => photo.editor).length;
  const total = results.childElementCount;
  const failed = total - done - waiting.length - sending;
  const counts = [
    total && `${done} of ${total} captioned`,
    failed && `${failed} failed`,
    passedOver && `${passedOver} passed over as not images`,
    more,
  ];
  status.textContent = counts.filter(Boolean).join(" · ");
  save.hidden = hint.hidden = !done;
}

/** `files` are pairs of a name and a file. A name with a "/" was found in a folder. */
function add(files) {
  const before = results.childElementCount;
  let repeated = 0;
  const order = new Intl.Collator(undefined, { numeric: true });
  for (const [name, file] of files.sort(([a], [b]) => order.compare(a, b))) {
    const known = photos.get(name);
    const isImage = data.suffixes.some((suffix) => name.toLowerCase().endsWith(suffix)) && !name.includes("/.");
    if (name.includes("/") && !isImage) passedOver++;
    else if (known?.failed) Object.assign(known, { file }).enqueue();
    else if (known?.file.size === file.size && known.file.lastModified === file.lastModified) repeated++;
    else if (known) new Photo(name, file).fail("another photograph has this name; add their folders instead");
    else photos.set(name, new Photo(name, file)).get(name).enqueue();
  }
  report(repeated ? `${repeated} already here` : files.length ? "" : "that folder is empty");
  results.children[before]?.scrollIntoView({ block: "nearest" });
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
  const captioned = [...photos.values()].filter((photo) => photo.editor);
  const rows = captioned
    .map(({ name, editor, original }) => {
      const caption = editor.value.replace(/\s*\n\s*/g, " ").trim();
      return { image: name, caption, corrected: caption !== original };
    })
    .filter((row) => row.caption);
  const lines = new Blob(rows.map((row) => `${JSON.stringify(row)}\n`), { type: "application/x-ndjson" });
  if (rows.length) element("a", { href: URL.createObjectURL(lines), download: "captions.jsonl" }).click();
  unsaved = false;
  report(`saved ${rows.length}, and left out ${results.childElementCount - rows.length}`);
};

for (const input of drop.querySelectorAll("input")) {
  input.onchange = () => {
    add([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
    input.value = ""; // so that the same file can be chosen again
  };
}
document.onpaste = ({ clipboardData: { files } }) => {
  // Browsers give every pasted picture this one name.
  const named = (file) => [file.name === "image.png" ? `pasted-${++pastes}.png` : file.name, file];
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
  const found = items.map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()]; // only while the event lasts
    return entry?.isDirectory ? filesIn(entry) : [[file.name, file]];
  });
  await Promise.all(found).then(
    (lists) => add(lists.flat()),
    () => report("That folder cannot be read; choose it with the link above."),
  );
};
window.onbeforeunload = (event) => {
  if (unsaved) event.preventDefault();
};
document.getElementById("endpoint").textContent = endpoint;
