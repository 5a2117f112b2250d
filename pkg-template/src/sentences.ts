// `Intl.Segmenter` ends a sentence at each line break, and at each period before a capital.

const ITEM_NUMBER = /(?<=^[ \t]{0,8}|[.:!?] )\d{1,3}(?:\.\d{1,3}){0,3}\.(?=\s)/gm;

/** Or an initial. Those that often end a sentence too, such as "etc.", are left out. */
const ABBREVIATION =
  /(?<=^|[\s(“"])(?:(?:[A-Z]\.){1,3}[A-Z]|[A-HJ-Z]|Mrs?|Ms|Dr|Prof|St|Mt|Rev|Sra?|Mme|Figs?|Vol|cf|vs|e\.g|i\.e)\./g;

/** A list item, a heading, a table's row or a blank line. */
const BLOCK = /^\s*(?:[-*+•]\s|[\d_]{1,15}[_)]\s|[#|]|$)/;
const HEADING = /^\s*[#|]/;
const CLAUSE_END = /\p{STerm}(?:\P{L}|$)|[。！？;]|:\s*$/u;
const SENTENCE_END = /\p{STerm}["'”’)]?$/u;

/** A shorter line was ended on purpose, if a capital follows. */
const FULL_LINE = 40;

/** The text, as long as it was, with the periods and line breaks that end no sentence hidden. */
export function withoutFalseBreaks(text: string): string {
  const hide = (found: string): string => found.replaceAll('.', '_');
  const lines = text.replace(ITEM_NUMBER, hide).replace(ABBREVIATION, hide).split('\n');
  // Only prose is wrapped, and its sentence or clause ends somewhere below. The entries of a plain list have no end.
  let below = '';
  let endsBelow = false;
  for (let index = lines.length - 1; index >= 0; index--) {
    const line = lines[index] as string;
    const words = line.trimEnd();
    const isOpen = words !== '' && !HEADING.test(words) && !SENTENCE_END.test(words);
    const goesOn = words.length >= FULL_LINE || !/^\s*[\p{Lu}\d]/u.test(below);
    const wraps: boolean = endsBelow && isOpen && goesOn && !BLOCK.test(below);
    if (index < lines.length - 1) lines[index] = wraps ? words.padEnd(line.length + 1) : `${line}\n`;
    below = line;
    endsBelow = wraps || CLAUSE_END.test(line);
  }
  return lines.join('');
}
