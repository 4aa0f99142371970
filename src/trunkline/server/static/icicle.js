// The tree: a row for each prompt, and one tall block for what several share.

import { element, percent, sum, whole } from "./page.js";

const MOST_BLOCKS = 80; // each adds at most one row
const FULL_PIXELS = 400;
const ROW_PIXELS = [5, 34];
const LINE_PIXELS = 16;

const favoured = (block) => block.pinned || block.requests > 0;
// By the square root, so that a short question can be read beside a long document.
const lengthOf = (block) => Math.sqrt(Math.max(1, block.end - block.start));

/** The weightiest blocks under `top`, as a tree. What is left out under a block becomes one `rest` row. */
function choose(outline, top) {
  const root = { weight: top?.weight ?? outline.tokens, start: 0, end: 0, children: [] };
  const shown = new Map([[top ? "top" : null, root]]);
  for (const block of outline.blocks.toSorted((a, b) => favoured(b) - favoured(a) || b.weight - a.weight)) {
    const parent = shown.get(block === top ? "top" : block.parent);
    if (!parent || shown.size > MOST_BLOCKS) continue;
    shown.set(block.id, { ...block, children: [] });
    parent.children.push(shown.get(block.id));
  }
  const typical = sum([...shown.values()], lengthOf) / shown.size;
  for (const block of shown.values()) {
    const rest = block.weight - (block.end - block.start) - sum(block.children, (child) => child.weight);
    // An order that does not depend on what is running keeps the picture still.
    block.children.sort((a, b) => b.weight - a.weight || a.id - b.id);
    if (rest > 0) block.children.push({ id: `rest ${block.id}`, rest, start: 0, end: typical ** 2, children: [] });
  }
  return root;
}

/** Gives each block its `left`, `row` and `rows`, and lists it. Returns the rows of them all. */
function place(blocks, left, firstRow, placed) {
  let row = firstRow;
  for (const block of blocks) {
    placed.push(Object.assign(block, { left, row }));
    block.rows = Math.max(1, place(block.children, left + lengthOf(block), row, placed));
    row += block.rows;
  }
  return row - firstRow;
}

function contents(block, widthPixels, heightPixels) {
  const lines = Math.floor((heightPixels - 4) / LINE_PIXELS);
  const words = block.rest ? [`${whole(block.rest)} more tokens`] : [element("b", {}, whole(block.end - block.start)), ` ${block.quote}`];
  const style = { webkitLineClamp: widthPixels > 90 ? lines : 1 };
  const label = lines > 0 && widthPixels > 40 && element("span", { style }, ...(widthPixels > 76 ? words : words.slice(0, 1)));
  if (block.rest) return [label];
  const share = (position) => percent((position - block.start) / (block.end - block.start));
  return [
    block.frontier < block.end && block.requests > 0 && element("i", { className: "unwritten", style: { left: share(block.frontier) } }),
    ...block.checkpoints.map((position) => element("i", { className: "checkpoint", style: { left: share(position) } })),
    label,
  ];
}

/** Blocks keep their elements from one drawing to the next, and so their focus. */
export function drawIcicle(container, outline, top, selectedId) {
  const placed = [];
  const rows = place(choose(outline, top).children, 0, 0, placed);
  const length = Math.max(...placed.map((block) => block.left + lengthOf(block)));
  const rowPixels = Math.round(Math.max(ROW_PIXELS[0], Math.min(FULL_PIXELS / rows, ROW_PIXELS[1])));
  const fullWidth = container.clientWidth;
  const unused = new Map([...container.children].map((button) => [button.value, button]));
  for (const block of placed) {
    const id = String(block.id);
    const button = unused.get(id) ?? container.appendChild(element("button", { value: id, disabled: !!block.rest }));
    const [width, height] = [lengthOf(block) / length, block.rows * rowPixels];
    const marks = { rest: block.rest, pinned: block.pinned, held: block.requests, selected: id === selectedId, thin: height < 12 };
    unused.delete(id);
    button.className = ["block", block.tier ?? "", ...Object.keys(marks).filter((name) => marks[name])].join(" ");
    button.title = block.rest ? `${whole(block.rest)} more tokens` : `${describe(block)}\n${block.quote}`;
    Object.assign(button.style, {
      left: percent(block.left / length),
      width: percent(width),
      top: `${block.row * rowPixels}px`,
      height: `${height}px`,
    });
    button.replaceChildren(...contents(block, width * fullWidth, height).filter(Boolean));
  }
  unused.forEach((button) => button.remove());
  container.style.height = `${rows * rowPixels}px`;
}

export function describe(block) {
  return [
    `Tokens ${whole(block.start)} to ${whole(block.end)}`,
    block.tier === "nowhere" ? "not in memory" : `on the ${block.tier}`,
    block.pinned && "pinned",
    block.requests > 0 && "in use",
    block.salted && "under a cache_salt",
  ].filter(Boolean).join(" · ");
}
