// Ranks the hits of Quarto's search box: the manual before the source notebooks, and a query's words in any order.

const MANUAL = /^(howto\/|reference\/|tutorials\/|index\.html|results\.html)/;
const FOLDER_WEIGHTS = { howto: 1.8, reference: 1.3 };
const FILLERS = new Set("a an and can do does for from how i in is it my of on the to what with".split(" "));

function wordsOf(query) {
  const words = query.toLowerCase().match(/[\p{L}\p{N}_]+/gu) ?? [];
  const telling = words.filter((word) => !FILLERS.has(word));
  return telling.length ? telling : words;
}

// "resuming" finds "resume", and "checkpoints" finds "checkpoint".
function stemOf(word) {
  return word.replace(/(?<=\p{L}{4})(ing|ed|es|e|s)$/u, "");
}

// A stem counts only at the start of a word, or "oom" would find "room".
function patternOf(stem) {
  return new RegExp(`(?<![a-z])${stem}`, "gi");
}

function count(pattern, text) {
  return text?.match(pattern)?.length ?? 0;
}

// 0 if the entry lacks the word.
function wordScore(pattern, entry) {
  const inTitle = count(pattern, entry.title) ? 4 : 0;
  const inHeading = count(pattern, entry.section) ? 3 : 0;
  const mentions = count(pattern, entry.text);
  return inTitle + inHeading + (3 * mentions) / (mentions + 2);
}

// 0 unless the entry has every word.
function entryScore(patterns, entry) {
  const scores = patterns.map((pattern) => wordScore(pattern, entry));
  if (scores.includes(0)) return 0;
  const folder = entry.href.split("/")[0];
  const weight = FOLDER_WEIGHTS[folder] ?? 1;
  return weight * scores.reduce((sum, score) => sum + score, 0);
}

function ranked(entries, patterns) {
  return entries
    .map((entry) => ({ entry, inManual: MANUAL.test(entry.href), score: entryScore(patterns, entry) }))
    .filter((hit) => hit.score > 0)
    .sort((first, second) => second.inManual - first.inManual || second.score - first.score);
}

// The text around the query, or else around one of its words. `highlightMatch` is Quarto's.
function excerpt(text, query, stems) {
  const found = [query.trim(), ...stems].find((part) => text.toLowerCase().includes(part.toLowerCase()));
  return found ? highlightMatch(found, text) : text.split(/\s+/, 30).join(" ");
}

// Quarto's search box calls the global function of this name.
window.fuseSearch = async function (query, fuse, { limit }) {
  const stems = wordsOf(query).map(stemOf);
  const hits = ranked(fuse.getIndex().docs, stems.map(patternOf));
  return hits.slice(0, limit).map(({ entry, inManual }) => ({
    ...entry,
    title: inManual ? entry.title : `Source: ${entry.title}`,
    text: excerpt(entry.text, query, stems),
  }));
};
