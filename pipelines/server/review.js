// The cards of a finished job. What is accepted stays in the browser until the job's file has it.

const RETRY_MS = 2000;
const PATIENCE_MS = 60000;

let pictures = Promise.resolve(); // One at a time, so that a correction never waits for a connection.
let isSending = false;
let trouble = "";

async function ask(path, options = {}) {
  const response = await fetch(path, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
    throw new Error("the server does not answer");
  });
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  throw new Error(typeof reply?.detail === "string" ? reply.detail : `the server answered ${response.status}`);
}

class Row extends Card {
  change(text, accepted) {
    if (accepted) this.problem = "";
    super.change(text, accepted);
    if (accepted) send();
  }

  illustrate(stage) {
    pictures = pictures.then(async () => {
      if (!stage.isConnected) return;
      try {
        const [preview, width, height] = await ask(`api/picture?${new URLSearchParams({ image: this.image })}`);
        stage.replaceWith(new Picture(preview, this.image, width, height).element);
      } catch (error) {
        stage.textContent = `No picture: ${error.message}`;
        this.element?.addEventListener("focusin", () => this.illustrate(stage), { once: true });
      }
    });
  }

  /** The file has `sent`, though the card may have been edited again meanwhile. */
  saved(sent) {
    Object.assign(this, { caption: sent.text, reviewed: true, needs_review: false });
    this.note(this.edit === sent ? null : { ...this.edit, seen: sent.text });
  }

  /** Somebody else has changed the row to `now`, or deleted it. */
  refused(now) {
    this.problem = now === null ? "Not saved: its row has left the file." : `Not saved: the file now has “${now}”. Accept again to replace that.`;
    this.caption = now ?? this.caption;
    this.note({ text: this.text, accepted: false, seen: this.caption });
  }
}

async function send() {
  if (isSending) return;
  isSending = true;
  for (let due; (due = cards.filter((card) => card.edit?.accepted).map((card) => [card, card.edit])).length; ) {
    const body = JSON.stringify(Object.fromEntries(due.map(([card, { seen, text }]) => [card.image, [seen, text]])));
    try {
      const conflicts = await ask("api/corrections", { method: "POST", headers: { "Content-Type": "application/json" }, body });
      for (const [card, sent] of due) {
        if (Object.hasOwn(conflicts, card.image)) card.refused(conflicts[card.image]);
        else card.saved(sent);
      }
      trouble = "";
    } catch (error) {
      trouble = error.message;
    }
    report();
    if (trouble) await new Promise((resume) => setTimeout(resume, RETRY_MS));
  }
  isSending = false;
}

function progress() {
  const [unsent, drafts] = [true, false].map((accepted) => count((card) => card.edit?.accepted === accepted && !card.problem));
  const refused = count((card) => card.problem);
  return [
    `${count((card) => card.reviewed && !card.edit)} of ${cards.length} accepted and saved`,
    unsent && `${unsent} waiting to be saved`,
    drafts && `${drafts} edited but not accepted`,
    refused && `${refused} not saved, since the file has changed`,
    trouble,
  ];
}

try {
  for (const facts of await ask("api/captions")) new Row(JSON.stringify([data.job, facts.image]), facts);
} catch (error) {
  trouble = error.message;
}
begin();
send();
