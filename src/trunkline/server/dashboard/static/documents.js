// Makes a pin's text as `--pin` does (frontend/pins/files.py), so that both give the same tokens.

const MAX_BYTES = 32 * 2 ** 20;
const BLANK = /[\p{White_Space}\x1c-\x1f]/u; // as Python has it

/** Without a byte-order mark, carriage returns or blank lines at its end. Empty if it is all blank. */
export function normalized(raw) {
  const text = raw.replace(/^\ufeff/, "").replace(/\r\n?/g, "\n");
  let end = text.length;
  while (end && BLANK.test(text[end - 1])) end--;
  return end ? text.slice(0, end) + text.slice(end).split("\n", 1)[0] : "";
}

/** One file gives its text. Several give each text under its name, as a folder does, without the hidden and the empty. */
export async function readFiles(files) {
  const isFolder = files.length > 1;
  const wanted = files.filter(({ name }) => !(isFolder && name.startsWith("."))).sort(byName);
  if (wanted.reduce((bytes, file) => bytes + file.size, 0) > MAX_BYTES) throw new Error(`A pin's text is limited to ${MAX_BYTES >> 20} MiB.`);
  const documents = [];
  for (const file of wanted) {
    const text = await readText(file);
    if (text) documents.push({ name: file.name, text });
  }
  if (!documents.length) throw new Error(isFolder ? "These files are all empty or hidden." : `${JSON.stringify(files[0].name)} is empty.`);
  const wrapped = ({ name, text }) => `<document name=${JSON.stringify(name)}>\n${text}\n</document>`;
  return {
    text: isFolder ? documents.map(wrapped).join("\n\n") : documents[0].text,
    names: documents.map(({ name }) => name),
    leftOut: files.length - documents.length,
  };
}

async function readText(file) {
  const name = JSON.stringify(file.name);
  const bytes = await file.arrayBuffer().catch(() => Promise.reject(new Error(`${name} cannot be read.`)));
  const text = decoded(bytes);
  // UTF-16 without a byte-order mark passes for UTF-8, and a PDF's bytes may all be ASCII.
  if (text === null || text.includes("\0") || /\.pdf$/i.test(file.name)) throw new Error(`${name} is not UTF-8 text: save it as that, or leave it out.`);
  return normalized(text);
}

function decoded(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    return null;
  }
}

const byName = (one, other) => byCodePoints(caseless(one.name), caseless(other.name)) || byCodePoints(one.name, other.name);

/** Python's `casefold`: "ß" is "ss" and "ς" is "σ", but "ı" is not "i". */
const caseless = (name) => name.replace(/[^ı]/gu, (letter) => letter.toLowerCase().toUpperCase().toLowerCase());

/** `<` compares UTF-16 units, which puts an emoji before some letters. */
function byCodePoints(one, other) {
  let at = 0;
  while (at < one.length && one[at] === other[at]) at++;
  return (one.codePointAt(at) ?? -1) - (other.codePointAt(at) ?? -1);
}
