// Tokens by their ids, and by their spellings.
#include "text/tokenizer.h"

bool vocabulary_create(op_frame *op, vocabulary *v, size_t most_tokens) {
  size_t size = 2;
  while (size < 2 * most_tokens) size *= 2;
  v->by_spelling = calloc(size, sizeof(token));
  v->mask = size - 1;
  return have_memory(op, v->by_spelling);
}

void vocabulary_free(vocabulary *v) {
  free(v->text.data);
  free(v->by_id.data);
  free(v->by_spelling);
}

// The spelling's slot, or the free one where it belongs. The hash is FNV-1a.
static token *probe(const vocabulary *v, span spelling) {
  uint64_t hash = 0xCBF29CE484222325;
  for (size_t i = 0; i < spelling.bytes; i++) {
    hash = (hash ^ (unsigned char)spelling.at[i]) * 0x100000001B3;
  }
  for (size_t at = hash_key(hash);; at++) {
    token *slot = &v->by_spelling[at & v->mask];
    if (!slot->exists) return slot;
    if (slot->bytes == spelling.bytes && span_starts(spelling_of(v, slot), spelling)) return slot;
  }
}

token *find_token(const vocabulary *v, span spelling) {
  token *slot = probe(v, spelling);
  return slot->exists ? slot : NULL;
}

token *token_of(const vocabulary *v, int32_t id) {
  bool is_inside = id >= 0 && (size_t)id < COUNT(v->by_id, token);
  return is_inside && ITEMS(v->by_id, token)[id].exists ? &ITEMS(v->by_id, token)[id] : NULL;
}

bool vocabulary_respell(op_frame *op, vocabulary *v, int32_t id, span spelling) {
  ITEMS(v->by_id, token)[id] = (token){(uint32_t)v->text.bytes, (uint32_t)spelling.bytes, id, true};
  return add_text(op, &v->text, spelling);
}

token *vocabulary_add(const section *s, vocabulary *v, span spelling, int32_t id) {
  const token *other = token_of(v, id);
  if (!SECTION_REQUIRE(s, !other, "\"%.*s\" and \"%.*s\" both have the id %d",
                       SHOWN(spelling_of(v, other)), SHOWN(spelling), id)) {
    return NULL;
  }
  while (COUNT(v->by_id, token) <= (size_t)id) {
    if (!ARRAY_PUSH(s->op, &v->by_id, token, 0)) return NULL;
  }
  if (!vocabulary_respell(s->op, v, id, spelling)) return NULL;
  token *slot = probe(v, spelling);
  *slot = ITEMS(v->by_id, token)[id];
  return slot;
}

size_t gk_tokenizer_size(const gk_tokenizer *tokenizer) {
  return COUNT(tokenizer->vocabulary.by_id, token);
}

int32_t gk_tokenizer_id(const gk_tokenizer *tokenizer, const char *spelling, size_t bytes) {
  const token *found = find_token(&tokenizer->vocabulary, (span){bytes ? spelling : "", bytes});
  return found ? found->id : -1;
}

const char *gk_tokenizer_token(const gk_tokenizer *tokenizer, int32_t id, size_t *bytes) {
  const token *found = token_of(&tokenizer->vocabulary, id);
  *bytes = found ? found->bytes : 0;
  return found ? spelling_of(&tokenizer->vocabulary, found).at : NULL;
}
