// Selecting words in a completion.

const MAX_PHRASE_LENGTH = 200;

/** The range that is selected under `root`, or null. */
function selectedRange(root) {
  const selection = getSelection();
  if (!selection.rangeCount || selection.isCollapsed) return null;
  const range = selection.getRangeAt(0);
  return root.contains(range.startContainer) ? range : null;
}

function completionAround(node) {
  const element = node.nodeType === Node.ELEMENT_NODE ? node : node.parentElement;
  return element.closest("[data-completions] .odpo-text");
}

/** The words that `range` touches in the completion where it begins, each of them whole. */
function selectedWords(range) {
  const completion = completionAround(range.startContainer);
  if (!completion) return "";
  const before = document.createRange();
  before.setStart(completion, 0);
  before.setEnd(range.startContainer, range.startOffset);
  const start = before.toString().length;
  const end = start + range.toString().length;
  const text = completion.textContent;
  if (text.slice(start, end).trim() !== range.toString().trim()) return ""; // it runs on into other text

  const words = [...new Intl.Segmenter(undefined, {granularity: "word"}).segment(text)];
  const touched = words.filter(({index, segment}) => index < end && index + segment.length > start);
  return touched.map(({segment}) => segment).join("").trim();
}

/** Whether making `section` like `wanted` would change a completion in which the reader has selected something. */
function wouldDisturbSelection(section, wanted) {
  const range = selectedRange(section);
  const completion = range && completionAround(range.startContainer);
  if (!completion) return false;
  const path = [];
  for (let node = completion; node !== section; node = node.parentNode) {
    path.unshift([...node.parentNode.childNodes].indexOf(node));
  }
  const successor = path.reduce((node, index) => node?.childNodes[index], wanted);
  return successor?.textContent !== completion.textContent || successor.childNodes.length !== completion.childNodes.length;
}

/** Offers a button under the selected words. A selection alone does nothing: it may be meant for copying. */
function addWhyButton(root, ask) {
  const button = document.createElement("button");
  button.type = "button";
  button.className = "odpo-main odpo-ask";
  button.textContent = "Why?";
  button.hidden = true;
  root.append(button);

  function place() {
    const range = selectedRange(root);
    const words = range ? selectedWords(range) : "";
    const box = words && [...range.getClientRects()].findLast(({width}) => width > 0);
    button.hidden = !box || words.length > MAX_PHRASE_LENGTH;
    if (button.hidden) return;
    button.value = words;
    button.title = `Why does the model write “${words}”?`;
    const frame = root.getBoundingClientRect();
    button.style.left = `${Math.max(0, Math.min(box.right - frame.left - 20, frame.width - button.offsetWidth))}px`;
    button.style.top = `${box.bottom - frame.top + 5}px`;
  }

  root.addEventListener("scroll", place, {capture: true, passive: true});
  button.addEventListener("mousedown", (event) => event.preventDefault()); // which would clear the selection
  button.addEventListener("click", () => {
    getSelection().removeAllRanges();
    ask(button.value);
  });
  return place;
}
