// Byte-pair encoding. A word starts as a linked list with a symbol for each character, and a
// priority queue yields the merge of lowest rank, the leftmost first, in O(n log n).
//
// A file with no pre-tokenizer makes one word of a whole text. So a word is cut wherever no merge
// could ever join two neighbours, which changes no result and keeps the queue short.
#include <stdio.h>

#include "text/tokenizer.h"

static size_t joint_bit(int32_t left, int32_t right) {
  return hash_key(pair_key(left, right)) % JOINT_BITS;
}

static int32_t last_character(span text) {
  return character_at(text, previous_start(text, text.bytes));
}

static int32_t model_id(const gk_tokenizer *t, span spelling) {
  const token *found = find_token(&t->vocabulary, spelling);
  return found && found->in_model ? found->id : -1;
}

// ---- Reading ----

static void read_vocab(const section *s, gk_tokenizer *t, size_t added_count) {
  const gk_json *vocab = field(s, "vocab", GK_JSON_OBJECT);
  vocabulary_create(s->op, &t->vocabulary, vocab->count + added_count);
  for (size_t i = 0; i < vocab->count && op_ok(s->op); i++) {
    const gk_json *item = &vocab->items[i];
    span spelling = checked_text(s, "a token of vocab", (span){item->key, item->key_bytes});
    token *added = vocabulary_add(s, &t->vocabulary, spelling, as_id(s, "an id of vocab", item));
    if (!added) return;
    added->in_model = true;
    if (spelling.bytes == character_bytes(*spelling.at)) {
      pair_put(s->op, &t->model.characters, character_at(spelling, 0), 0, added->id, 0);
    }
  }
}

// A merge is "left right" or ["left", "right"].
static bool read_pair(const section *s, const gk_json *merge, size_t number, span pair[2]) {
  if (merge->kind == GK_JSON_ARRAY && merge->count == 2) {
    for (int i = 0; i < 2; i++) pair[i] = as_text(s, "a token of merges", &merge->items[i]);
  } else if (merge->kind == GK_JSON_STRING) {
    span text = as_text(s, "a merge", merge);
    const char *space = memchr(text.at, ' ', text.bytes);
    if (space && space == memrchr(text.at, ' ', text.bytes)) {
      pair[0] = span_part(text, 0, (size_t)(space - text.at));
      pair[1] = span_part(text, pair[0].bytes + 1, text.bytes);
    }
  }
  return SECTION_REQUIRE(s, pair[0].bytes && pair[1].bytes, "merge %zu is not two tokens", number);
}

static void read_merges(const section *s, gk_tokenizer *t) {
  const gk_json *merges = field(s, "merges", GK_JSON_ARRAY);
  array joined = {0};
  for (size_t i = 0; i < merges->count && op_ok(s->op); i++) {
    const gk_json *merge = &merges->items[i];
    if (merge->text && span_starts(span_of(merge->text), span_of("#version"))) continue;
    span parts[3] = {{"", 0}, {"", 0}};
    joined.bytes = 0;
    if (!read_pair(s, merge, i + 1, parts) || !add_text(s->op, &joined, parts[0]) ||
        !add_text(s->op, &joined, parts[1])) {
      break;
    }
    parts[2] = array_text(&joined);
    int32_t ids[3];
    for (int j = 0; j < 3; j++) {
      ids[j] = model_id(t, parts[j]);
      SECTION_REQUIRE(s, ids[j] >= 0, "merge %zu needs \"%.*s\", which vocab lacks", i + 1,
                      SHOWN(parts[j]));
    }
    if (op_ok(s->op)) pair_put(s->op, &t->model.merges, ids[0], ids[1], ids[2], (int32_t)i);
    size_t bit = joint_bit(last_character(parts[0]), character_at(parts[1], 0));
    t->model.joints[bit / 8] |= 1 << bit % 8;
  }
  free(joined.data);
}

static void refuse_variants(const section *s) {
  if (optional_field(s, "dropout")) {
    gk_scalar rate = field(s, "dropout", GK_JSON_NUMBER)->number;
    SECTION_REQUIRE(s, rate.is_integer ? rate.integer == 0 : rate.real == 0, "%s is not supported",
                    "dropout");
  }
  for (const char *const *key = WORDS("continuing_subword_prefix", "end_of_word_suffix"); *key;
       key++) {
    SECTION_REQUIRE(s, !optional_field(s, *key) || text_field(s, *key).bytes == 0,
                    "%s is not supported", *key);
  }
}

void read_model(const section *file, gk_tokenizer *t, size_t added_count) {
  section s = open_section(file, "model", field(file, "model", GK_JSON_OBJECT));
  // The oldest files give no type.
  if (*s.type ? strcmp(s.type, "BPE") != 0 : !optional_field(&s, "merges")) {
    file_fail(s.op, s.path, "%s is not supported: gk reads only BPE",
              *s.type ? s.name : "its model");
  }
  only_fields(&s, WORDS("vocab", "merges", "dropout", "unk_token", "fuse_unk", "byte_fallback",
                        "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"));
  refuse_variants(&s);
  read_vocab(&s, t, added_count);
  read_merges(&s, t);
  if (!op_ok(s.op)) return;
  bpe_model *m = &t->model;
  m->ignores_merges = flag_field(&s, "ignore_merges", false);
  m->fuses_unknown = flag_field(&s, "fuse_unk", false);
  m->has_unknown = optional_field(&s, "unk_token") != NULL;
  m->unknown_id = m->has_unknown ? model_id(t, text_field(&s, "unk_token")) : -1;
  bool falls_back = flag_field(&s, "byte_fallback", false);
  for (int byte = 0; byte < 256; byte++) {
    char spelling[8];
    snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
    m->byte_ids[byte] = falls_back ? model_id(t, span_of(spelling)) : -1;
  }
}

// ---- Merging ----

typedef struct {
  int32_t id;
  int32_t previous, next;  // positions; -1 and the count at the ends
  int32_t rank, merged;    // of the merge with the next one; a rank of -1 if there is none
} symbol;

// The queue is a binary heap of a rank in the high half and a position in the low half.
static void enqueue(array *queue, uint64_t key) {
  uint64_t *heap = queue->data;
  size_t at = COUNT(*queue, uint64_t);
  for (; at > 0 && heap[(at - 1) / 2] > key; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = key;
  queue->bytes += sizeof key;
}

static uint64_t dequeue(array *queue) {
  queue->bytes -= sizeof(uint64_t);
  size_t count = COUNT(*queue, uint64_t), at = 0;
  uint64_t *heap = queue->data, least = heap[0], key = heap[count];
  for (size_t child = 1; child < count; at = child, child = 2 * child + 1) {
    child += heap[child + 1] < heap[child];  // heap[count] is still `key`, which ends the loop
    if (key <= heap[child]) break;
    heap[at] = heap[child];
  }
  heap[at] = key;
  return least;
}

// Looks up the merge of a symbol with the next. An older entry of the queue is known by its rank.
static void consider(encoder *e, symbol *symbols, int32_t at, int32_t count) {
  symbol *s = &symbols[at];
  const pair_slot *merge =
      s->next < count ? pair_find(&e->tokenizer->model.merges, s->id, symbols[s->next].id) : NULL;
  s->rank = merge ? merge->rank : -1;
  if (!merge) return;
  s->merged = merge->value;
  enqueue(&e->queue, (uint64_t)merge->rank << 32 | (uint32_t)at);
}

// Merges the symbols so far, and moves them to the ids.
static void flush(encoder *e) {
  symbol *symbols = e->symbols.data;
  int32_t count = (int32_t)COUNT(e->symbols, symbol);
  e->symbols.bytes = 0;
  // Each merge takes one entry from the queue, and adds two at most.
  if (!array_room(e->op, &e->queue, 2 * (size_t)count * sizeof(uint64_t))) return;
  for (int32_t at = 0; at + 1 < count; at++) consider(e, symbols, at, count);
  while (e->queue.bytes > 0) {
    uint64_t key = dequeue(&e->queue);
    int32_t at = (int32_t)(uint32_t)key;
    symbol *s = &symbols[at];
    if (s->rank != (int32_t)(key >> 32)) continue;
    symbols[s->next].rank = -1;
    s->id = s->merged;
    s->next = symbols[s->next].next;
    if (s->next < count) symbols[s->next].previous = at;
    consider(e, symbols, at, count);
    if (s->previous >= 0) consider(e, symbols, s->previous, count);
  }
  for (int32_t at = 0; at < count; at = symbols[at].next) {
    ARRAY_PUSH(e->op, &e->ids, int32_t, symbols[at].id);
  }
}

static void add_symbol(encoder *e, int32_t id) {
  int32_t at = (int32_t)COUNT(e->symbols, symbol);
  if (OP_REQUIRE(e->op, at < INT32_MAX, "text has a word of more than %d characters", INT32_MAX)) {
    ARRAY_PUSH(e->op, &e->symbols, symbol, id, at - 1, at + 1, -1);
  }
}

static bool add_bytes(encoder *e, span character) {
  const int32_t *ids = e->tokenizer->model.byte_ids;
  const unsigned char *bytes = (const unsigned char *)character.at;
  for (size_t i = 0; i < character.bytes; i++) {
    if (ids[bytes[i]] < 0) return false;
  }
  for (size_t i = 0; i < character.bytes; i++) add_symbol(e, ids[bytes[i]]);
  return true;
}

void encode_word(encoder *e, span word) {
  const bpe_model *m = &e->tokenizer->model;
  int32_t whole = m->ignores_merges ? model_id(e->tokenizer, word) : -1;
  if (whole >= 0) {
    ARRAY_PUSH(e->op, &e->ids, int32_t, whole);
    return;
  }
  // As in the library, an unknown token waits for the next known character, and so can come after
  // bytes that follow it. With no unknown token, such a character is dropped.
  bool owes_unknown = false;
  int32_t previous = -1;  // the character before, if it was known
  for (size_t at = 0; at < word.bytes && op_ok(e->op);) {
    size_t start = at;
    int32_t code = next_character(word, &at);
    const pair_slot *known = pair_find(&m->characters, code, 0);
    if (known) {
      size_t bit = joint_bit(previous, code);
      if (previous >= 0 && !(m->joints[bit / 8] >> bit % 8 & 1)) flush(e);
      if (owes_unknown) add_symbol(e, m->unknown_id);
      owes_unknown = false;
      add_symbol(e, known->value);
    } else if (!add_bytes(e, span_part(word, start, at)) && m->has_unknown &&
               OP_REQUIRE(e->op, m->unknown_id >= 0,
                          "U+%04X needs the tokenizer's unk_token, which its vocab lacks", code)) {
      if (owes_unknown && !m->fuses_unknown) add_symbol(e, m->unknown_id);
      owes_unknown = true;
    }
    previous = known ? code : -1;
  }
  if (owes_unknown) add_symbol(e, m->unknown_id);
  if (op_ok(e->op)) flush(e);
}
