// The input is a JSON file. It is refused, or gives a well-formed tree.
#include "fuzz.h"

static void check_tree(const gk_json *value) {
  CHECK((value->kind == GK_JSON_STRING) == (value->text != NULL));
  CHECK(!value->text || value->text[value->number.integer] == 0);
  for (size_t i = 0; i < value->count; i++) {
    CHECK((value->kind == GK_JSON_OBJECT) == (value->items[i].key != NULL));
    check_tree(&value->items[i]);
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  append("file", data, size);
  gk_json *tree;
  if (succeeds(gk_json_read(trial_context(), in_folder("file"), &tree))) {
    check_tree(tree);
    gk_json_release(tree);
    loaded_values++;
  }
  empty_folder();
  return 0;
}
