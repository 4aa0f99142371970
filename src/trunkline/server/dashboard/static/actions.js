// Shared by every user action: it runs once, asks before destroying anything, and shows its error.

import { find, sentence, update } from "./page.js";

const dialog = find("#confirm");

// Ignore double clicks and held keys: by then another control may be under the pointer or have the focus.
addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && swallow(event), true);
addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && !event.target.closest("textarea") && swallow(event), true);
addEventListener("mousedown", (event) => event.detail > 1 && isDialogOpen() && !event.target.closest("input, textarea, .opening") && event.preventDefault(), true);

function swallow(event) {
  event.preventDefault();
  event.stopPropagation();
}

/** Whether the user agrees. Unlike the browser's own `confirm`, it leaves the page running. */
export function confirmAction(question, subject, consequence, verb) {
  if (dialog.open) return Promise.resolve(false);
  update(find("#confirm h2"), question);
  update(find("#confirm .name"), subject);
  update(find("#confirm .consequence"), consequence);
  update(find("#confirm [value=yes]"), verb);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    const answer = () => {
      for (const part of dialog.querySelectorAll(".name, .consequence")) update(part);
      resolve(dialog.returnValue === "yes");
    };
    dialog.addEventListener("close", answer, { once: true });
  });
}

export const closeDialog = () => dialog.close();
export const isDialogOpen = () => !!find("dialog[open]");

for (const button of dialog.querySelectorAll("button")) button.addEventListener("click", () => dialog.close(button.value));

/** Runs `action` unless `control` is still busy with the last one. A failure is shown in `problem`. */
export async function runOnce(control, problem, action) {
  if (control.ariaDisabled) return;
  control.ariaDisabled = "true"; // `disabled` would take the focus away
  await attempt(problem, action);
  control.ariaDisabled = null;
}

export async function attempt(problem, action) {
  clear(problem);
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") showProblem(problem, error);
  }
}

export function showProblem(problem, error) {
  problem.dataset.status = error.status;
  problem.title = error.message;
  update(problem, ...sentence(error.message));
}

export function clear(problem) {
  problem.replaceChildren();
  problem.title = problem.dataset.status = "";
}

/** Clears the failures that had one of these HTTP statuses, or all, since their cause has gone. */
export function clearProblems(...statuses) {
  for (const problem of document.querySelectorAll("main .problem")) {
    if (!statuses.length || statuses.map(String).includes(problem.dataset.status)) clear(problem);
  }
}
