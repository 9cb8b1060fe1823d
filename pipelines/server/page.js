// Sends the photograph that is chosen, dropped or pasted, and shows the reply.

const drop = document.getElementById("drop");
const input = document.getElementById("file");
const status = document.getElementById("status");
const result = document.getElementById("result");
const endpoint = new URL("api/caption", location.href);
let latest; // An earlier photograph's reply may come after a later one's.

function say(text, failed = false) {
  status.textContent = text;
  status.classList.toggle("failed", failed);
}

async function request(file) {
  if (file.size > data.upload_bytes) throw new Error(`above the limit of ${data.upload_bytes / 1e6} MB`);
  const response = await fetch(`${endpoint}?attention=true&preview=true`, { method: "POST", body: file }).catch(() => {
    throw new Error("the server does not answer");
  });
  const reply = await response.json().catch(() => ({ detail: `the server answered ${response.status}` }));
  if (!reply.words) throw new Error(reply.detail.replace(/^the upload: /, ""));
  return reply;
}

async function submit(file) {
  if (!file) return;
  latest = file;
  say(`Captioning ${file.name}…`);
  try {
    const reply = await request(file);
    if (file !== latest) return;
    const picture = new Picture(reply.preview, reply.caption, reply.width, reply.height);
    const hint = "Point at a word, or reach it with Tab and the arrow keys, to see where the model looked.";
    result.replaceChildren(
      picture.element,
      sentence(reply, picture),
      directions(reply),
      element("p", { className: "note" }, hint),
    );
    result.hidden = false;
    say(file.name);
  } catch (error) {
    if (file !== latest) return;
    result.hidden = true;
    say(`${file.name}: ${error.message}`, true);
  }
}

input.onchange = () => {
  submit(input.files[0]);
  input.value = ""; // so that the same file can be chosen again
};
document.onpaste = (event) => submit(event.clipboardData.files[0]);
document.ondragleave = () => drop.classList.remove("over");
document.ondragover = (event) => {
  event.preventDefault();
  drop.classList.add("over");
};
document.ondrop = (event) => {
  event.preventDefault();
  drop.classList.remove("over");
  if (event.dataTransfer.files.length) submit(event.dataTransfer.files[0]);
  else say("That is not a file. Save the image first, and drop that.", true);
};
document.getElementById("endpoint").textContent = endpoint;
