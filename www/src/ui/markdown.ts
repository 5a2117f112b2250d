// Builds elements from Markdown's tokens. No HTML is ever parsed, and no image is fetched.

import { lexer, type MarkedToken, type Token, type Tokens } from 'marked';
import { make } from './dom.js';

export function markdown(text: string): (Node | string)[] {
  try {
    return render(lexer(text));
  } catch {
    // Nesting can be deeper than the stack.
    return [make('p', '', text)];
  }
}

const render = (tokens: Token[]): (Node | string)[] => (tokens as MarkedToken[]).flatMap(renderOne);

function renderOne(token: MarkedToken): Node | string | (Node | string)[] {
  switch (token.type) {
    case 'space':
    case 'def':
      return [];
    case 'paragraph':
      return make('p', '', ...render(token.tokens));
    case 'heading':
      return make('h2', '', ...render(token.tokens));
    case 'blockquote':
    case 'strong':
    case 'em':
    case 'del':
      return make(token.type, '', ...render(token.tokens));
    case 'br':
    case 'hr':
      return make(token.type, '');
    case 'code':
      return make('pre', '', token.text);
    case 'codespan':
      return make('code', '', token.text);
    case 'list':
      return list(token);
    case 'table':
      return make('table', '', row('th', token.header), ...token.rows.map((cells) => row('td', cells)));
    case 'link':
      return link(token);
    case 'text':
      return token.tokens ? render(token.tokens) : token.text;
    case 'escape':
      return token.text;
    default:
      return token.raw;
  }
}

function list({ ordered, start, items }: Tokens.List): HTMLElement {
  const entries = items.map((item) => make('li', '', ...render(item.tokens)));
  return ordered ? Object.assign(make('ol', '', ...entries), { start }) : make('ul', '', ...entries);
}

function row(tag: 'th' | 'td', cells: Tokens.TableCell[]): HTMLElement {
  return make('tr', '', ...cells.map((cell) => make(tag, '', ...render(cell.tokens))));
}

function link({ href, tokens, raw }: Tokens.Link): HTMLElement | string {
  if (!/^https?:\/\//i.test(href)) return raw;
  return Object.assign(make('a', '', ...render(tokens)), { href, title: href, target: '_blank', rel: 'noreferrer' });
}
