// The inside of a tokenizer. A text passes through a list of steps, each of which rewrites a piece
// or cuts it up, and BPE turns the last step's pieces into ids:
//
//   added tokens, the normalizer, the added tokens that are normalised, the pre-tokenizer, BPE
//
//   vocabulary.c  tokens and their ids
//   steps.c       the file's normalizers and pre-tokenizers as steps
//   encode.c      running the steps
//   added.c       added tokens, and finding them
//   bpe.c         the merges
//   decode.c      the file's decoder, as a stream
//   template.c    the file's post-processor
#ifndef GK_TEXT_TOKENIZER_H
#define GK_TEXT_TOKENIZER_H

#include "text/pattern.h"
#include "text/unicode.h"

// ---- The vocabulary ----

typedef struct {
  uint32_t offset, bytes;  // in the vocabulary's text
  int32_t id;
  bool exists;
  bool is_special;
  bool in_model;  // or else it is only an added token, which BPE does not see
} token;

typedef struct {
  array text;
  array by_id;         // of tokens
  token *by_spelling;  // a hash table
  size_t mask;
} vocabulary;

bool vocabulary_create(op_frame *op, vocabulary *v, size_t most_tokens);
void vocabulary_free(vocabulary *v);

// Refuses an id that is taken. The spelling is a new one.
token *vocabulary_add(const section *s, vocabulary *v, span spelling, int32_t id);

// Changes what an id decodes to, but not the spelling by which it is found.
bool vocabulary_respell(op_frame *op, vocabulary *v, int32_t id, span spelling);

// NULL if there is none.
token *find_token(const vocabulary *v, span spelling);
token *token_of(const vocabulary *v, int32_t id);

static inline span spelling_of(const vocabulary *v, const token *t) {
  return span_part(array_text(&v->text), t->offset, (size_t)t->offset + t->bytes);
}

// ---- BPE ----

#define JOINT_BITS (1 << 20)

typedef struct {
  pair_map merges;        // two ids to the merged id, and its rank
  pair_map characters;    // a character and 0 to its id
  int32_t byte_ids[256];  // of <0x00> and so on, for byte fallback; or -1
  int32_t unknown_id;     // or -1
  bool has_unknown, fuses_unknown, ignores_merges;
  // A Bloom filter of the pairs of characters that some merge joins: its left token's last, and its
  // right token's first.
  uint8_t joints[JOINT_BITS / 8];
} bpe_model;

// ---- Added tokens ----

typedef struct {
  int32_t id;
  bool is_special, is_single_word, strips_left, strips_right;
} added_token;

// A trie of bytes. Node 0 is the root, and any other is its edge's number.
typedef struct {
  pair_map edges;  // a node and a byte to the next node
  array ends;      // for each node but the root, the added_token that ends there; or an id of -1
  bool starts[256];
} added_set;

// ---- Steps ----

typedef enum {
  STEP_ADDED,
  STEP_NORMALIZE,
  STEP_REPLACE,
  STEP_PREPEND,
  STEP_SPLIT,
  STEP_BYTES,  // into GPT-2's alphabet
} step_kind;

// What becomes of a delimiter.
typedef enum { REMOVED, ISOLATED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS } behavior;

typedef struct {
  step_kind kind;
  const added_set *added;
  normal_form form;
  pcre2_code *pattern;
  array text;           // to prepend, or to replace with
  bool unless_present;  // a piece that starts with the text, or with a space, gets no more
  bool only_first;      // nor does any piece but the one at the start
  behavior behavior;
  bool inverts;  // the delimiters are what lies between the matches
} step;

#define MAX_STEPS 64

// ---- Decoding. The stages come in this order, and each may be absent. ----

typedef enum { BYTES_NONE, BYTES_LEVEL, BYTES_FALLBACK } byte_scheme;

typedef struct {
  bool adds_spaces;     // between tokens, as a file with no decoder does
  array from, to;       // a replacement within each token
  bool drops_in_first;  // the first token gets nothing in its place
  byte_scheme bytes;
  array stripped;  // a character, of which so many go from the start of the text
  int32_t strip_count;
  int stage;  // the last that has been read
} decoder;

struct gk_tokenizer {
  atomic_int references;
  vocabulary vocabulary;
  bpe_model model;
  added_set added, added_normalized;
  pcre2_code *word_character;  // for added tokens that must be single words
  step steps[MAX_STEPS];
  int step_count;
  decoder decoder;
  array template;  // of ids
  size_t before;   // how many of them come before the text
  bool has_template;
};

// ---- Loading. Each takes its part of the file. ----

void read_model(const section *file, gk_tokenizer *t, size_t added_count);
void read_steps(const section *file, gk_tokenizer *t);  // and the added tokens
void read_decoder(const section *file, decoder *d);
void read_template(const section *file, gk_tokenizer *t);

// The steps so far must be the first for added tokens, and the normalizer's.
void read_added_tokens(const section *file, gk_tokenizer *t);

// ---- Encoding ----

typedef struct {
  op_frame *op;
  const gk_tokenizer *tokenizer;
  gk_added_tokens added;
  span text;
  size_t written;  // by all steps so far
  array ids;
  array *normalized;  // if set, it receives the last step's pieces in place of BPE
  array rewritten[MAX_STEPS];
  array symbols, queue;  // BPE's
  matcher matcher;
} encoder;

// Frees all but the ids.
void encoder_free(encoder *e);

// Takes a piece through the steps from this one on.
void run_steps(encoder *e, int index, span piece);

void split_on_added(encoder *e, int index, span piece);
void encode_word(encoder *e, span word);

#endif
