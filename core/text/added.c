// Added tokens, which are cut out of a text before BPE. The leftmost spelling counts, and of those
// the longest.
#include "text/tokenizer.h"

#define LONGEST_ADDED 256  // bounds the search from each byte of a text

// ---- Reading ----

static void insert(const section *s, added_set *set, span spelling, added_token added) {
  if (!SECTION_REQUIRE(s, spelling.bytes > 0 && spelling.bytes <= LONGEST_ADDED,
                       "\"%.*s\" has %zu bytes; the limits are 1 and %d", SHOWN(spelling),
                       spelling.bytes, LONGEST_ADDED)) {
    return;
  }
  set->starts[(unsigned char)*spelling.at] = true;
  int32_t node = 0;
  for (size_t i = 0; i < spelling.bytes; i++) {
    int32_t byte = (unsigned char)spelling.at[i], fresh = (int32_t)set->edges.count + 1;
    const pair_slot *edge = pair_find(&set->edges, node, byte);
    if (!edge && !(pair_put(s->op, &set->edges, node, byte, fresh, 0) &&
                   ARRAY_PUSH(s->op, &set->ends, added_token, -1))) {
      return;
    }
    node = edge ? edge->value : fresh;
  }
  added_token *end = &ITEMS(set->ends, added_token)[node - 1];
  SECTION_REQUIRE(s, end->id < 0, "two tokens are spelt \"%.*s\"", SHOWN(spelling));
  *end = added;
}

// The library finds such a token by its normalised spelling, and decodes it to that too. It skips
// special tokens by their spelling, so one that has changed is never skipped.
static void insert_normalized(const section *s, gk_tokenizer *t, span content, added_token added) {
  array normalized = {0};
  op_frame op = op_begin(s->op->cx, "normalizer");
  encoder e = {.op = &op, .tokenizer = t, .text = content, .normalized = &normalized};
  run_steps(&e, 1, content);
  encoder_free(&e);
  gk_status status = op_end(&op);
  have_memory(s->op, status != GK_ERROR_MEMORY);
  SECTION_REQUIRE(s, status == GK_OK, "\"%.*s\": %s", SHOWN(content), gk_last_error(s->op->cx));
  span spelling = array_text(&normalized);
  insert(s, &t->added_normalized, spelling, added);
  if (op_ok(s->op) && !(spelling.bytes == content.bytes && span_starts(spelling, content))) {
    vocabulary_respell(s->op, &t->vocabulary, added.id, spelling);
  }
  free(normalized.data);
}

// The library pays no heed to the "id" field: a token that the model lacks takes the next id.
static void read_added_token(const section *s, gk_tokenizer *t, int32_t *next_id) {
  only_fields(s,
              WORDS("id", "content", "special", "single_word", "lstrip", "rstrip", "normalized"));
  span content = text_field(s, "content");
  if (content.bytes == 0) return;
  const token *found = find_token(&t->vocabulary, content);
  SECTION_REQUIRE(s, !found || found->in_model, "two tokens are spelt \"%.*s\"", SHOWN(content));
  if (!found) found = vocabulary_add(s, &t->vocabulary, content, (*next_id)++);
  if (!found || !op_ok(s->op)) return;
  added_token added = {found->id, flag_field(s, "special", false),
                       flag_field(s, "single_word", false), flag_field(s, "lstrip", false),
                       flag_field(s, "rstrip", false)};
  token_of(&t->vocabulary, added.id)->is_special = added.is_special;
  if (added.is_single_word && !t->word_character) {
    t->word_character = compile_pattern(s, span_of("[\\w\\x{200C}\\x{200D}]"), true);
  }
  bool is_normalized = flag_field(s, "normalized", !added.is_special);
  if (is_normalized && op_ok(s->op)) {
    insert_normalized(s, t, content, added);
  } else {
    insert(s, &t->added, content, added);
  }
}

void read_added_tokens(const section *file, gk_tokenizer *t) {
  if (!op_ok(file->op) || !optional_field(file, "added_tokens")) return;
  const gk_json *list = field(file, "added_tokens", GK_JSON_ARRAY);
  int32_t next_id = (int32_t)object_member(optional_field(file, "model"), "vocab")->count;
  for (size_t i = 0; i < list->count && op_ok(file->op); i++) {
    section s = open_section(file, "added_tokens", &list->items[i]);
    read_added_token(&s, t, &next_id);
  }
}

// ---- Finding ----

// The longest token that starts at `start`, and its end; or NULL.
static const added_token *longest_at(const added_set *set, span text, size_t start, size_t *end) {
  const added_token *longest = NULL;
  int32_t node = 0;
  for (size_t at = start; at < text.bytes; at++) {
    const pair_slot *edge = pair_find(&set->edges, node, (unsigned char)text.at[at]);
    if (!edge) break;
    node = edge->value;
    if (ITEMS(set->ends, added_token)[node - 1].id < 0) continue;
    longest = &ITEMS(set->ends, added_token)[node - 1];
    *end = at + 1;
  }
  return longest;
}

static bool is_word_character(encoder *e, span text, size_t at) {
  size_t start, end;
  return find_match(e->op, &e->matcher, e->tokenizer->word_character,
                    (span){text.at + at, character_bytes(text.at[at])}, 0, &start, &end);
}

static bool counts(encoder *e, const added_token *added, span text, size_t start, size_t end) {
  if (added->is_special && e->added != GK_ADDED_ALL) return false;
  if (!added->is_single_word) return true;
  return !(start > 0 && is_word_character(e, text, previous_start(text, start))) &&
         !(end < text.bytes && is_word_character(e, text, end));
}

static size_t skip_spaces(span text, size_t at) {
  while (at < text.bytes && in_ranges(WHITE_SPACE, character_at(text, at))) {
    at += character_bytes(text.at[at]);
  }
  return at;
}

static size_t skip_spaces_back(span text, size_t at, size_t least) {
  while (at > least && in_ranges(WHITE_SPACE, character_at(text, previous_start(text, at)))) {
    at = previous_start(text, at);
  }
  return at > least ? at : least;
}

// As in the library, the search goes on from the end of each spelling: past one that does not
// count, and through the spaces that a token has stripped.
void split_on_added(encoder *e, int index, span piece) {
  const added_set *set = e->tokenizer->steps[index].added;
  size_t done = 0, spaces_end = 0;
  for (size_t at = 0; e->added != GK_ADDED_NONE && at < piece.bytes && op_ok(e->op);) {
    size_t start = at++;
    if (!set->starts[(unsigned char)piece.at[start]]) continue;
    const added_token *added = longest_at(set, piece, start, &at);
    if (!added || !counts(e, added, piece, start, at)) continue;
    if (added->strips_left) start = skip_spaces_back(piece, start, done);
    if (added->strips_right && spaces_end < at) spaces_end = skip_spaces(piece, at);
    if (done < start) run_steps(e, index + 1, span_part(piece, done, start));
    done = added->strips_right ? spaces_end : at;
    if (start < done) ARRAY_PUSH(e->op, &e->ids, int32_t, added->id);
  }
  run_steps(e, index + 1, span_part(piece, done, piece.bytes));
}
