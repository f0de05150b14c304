// Loading a tokenizer, and its lifetime.
#include "text/tokenizer.h"

static const char *find_file(op_frame *op, const char *path) {
  struct stat status;
  if (stat(path, &status) != 0 || !S_ISDIR(status.st_mode)) return path;
  const char *file = op_format(op, "%s%stokenizer.json", path, ends_with(path, "/") ? "" : "/");
  FILE_REQUIRE(op, path, path_exists(file), "the folder has no tokenizer.json");
  return file;
}

static void read_file(op_frame *op, const char *path, const gk_json *json, gk_tokenizer *t) {
  FILE_REQUIRE(op, path, object_member(json, "model"),
               "it is not a tokenizer: it has no \"model\"");
  section file = open_section(&(section){op, path}, "tokenizer", json);
  // Truncation and padding are left over from a training run's batches. transformers ignores them
  // too.
  only_fields(&file, WORDS("version", "truncation", "padding", "added_tokens", "normalizer",
                           "pre_tokenizer", "model", "post_processor", "decoder"));
  if (optional_field(&file, "version")) choice_field(&file, "version", WORDS("1.0"));
  const gk_json *added = optional_field(&file, "added_tokens");
  read_model(&file, t, added ? added->count : 0);
  read_steps(&file, t);
  read_decoder(&file, &t->decoder);
  read_template(&file, t);
}

gk_status gk_tokenizer_load(gk_context *cx, const char *path, gk_tokenizer **out) {
  op_frame op = op_begin(cx, "tokenizer.load");
  if (OP_REQUIRE(&op, path, "the path is missing")) path = find_file(&op, path);
  gk_json *json = op_ok(&op) ? read_json_file(&op, path) : NULL;
  gk_tokenizer *t = json ? calloc(1, sizeof *t) : NULL;
  if (t) t->references = 1;
  if (have_memory(&op, t)) read_file(&op, path, json, t);
  gk_json_release(json);
  if (!op_ok(&op)) gk_tokenizer_release(t);
  *out = op_ok(&op) ? t : NULL;
  return op_end(&op);
}

gk_tokenizer *gk_tokenizer_retain(gk_tokenizer *tokenizer) {
  if (tokenizer) atomic_fetch_add(&tokenizer->references, 1);
  return tokenizer;
}

static void free_added(added_set *set) {
  free(set->edges.slots);
  free(set->ends.data);
}

void gk_tokenizer_release(gk_tokenizer *tokenizer) {
  if (!tokenizer || atomic_fetch_sub(&tokenizer->references, 1) > 1) return;
  vocabulary_free(&tokenizer->vocabulary);
  free(tokenizer->model.merges.slots);
  free(tokenizer->model.characters.slots);
  free_added(&tokenizer->added);
  free_added(&tokenizer->added_normalized);
  pcre2_code_free(tokenizer->word_character);
  for (int i = 0; i < tokenizer->step_count; i++) {
    pcre2_code_free(tokenizer->steps[i].pattern);
    free(tokenizer->steps[i].text.data);
  }
  free(tokenizer->decoder.from.data);
  free(tokenizer->decoder.to.data);
  free(tokenizer->decoder.stripped.data);
  free(tokenizer->template.data);
  free(tokenizer);
}
