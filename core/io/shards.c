// Sharded checkpoints: safetensors files, and a JSON index whose weight map says which holds what.
//
// A save never touches a file of the old checkpoint. Its shards take names that are free, the
// index's rename switches over atomically, and only then do the old shards go.
//
// Wherever a save is killed, a temporary index lists the shards that it has left: the new index is
// written before its shards, and a list of the old shards before the switch. The next save removes
// those that no index names. A file that was never listed may be anyone's, and stays.
#include <dirent.h>
#include <stdlib.h>
#include <unistd.h>

#include "io/formats.h"

// ---- Reading ----

static bool is_plain_name(const char *name) {
  return name && *name && !strpbrk(name, "/\\") && strcmp(name, ".") != 0 &&
         strcmp(name, "..") != 0;
}

static bool check_weight_map(op_frame *op, const char *path, const gk_json *map) {
  if (!FILE_REQUIRE(op, path, map && map->kind == GK_JSON_OBJECT,
                    "it is no shard index: it has no \"" WEIGHT_MAP_KEY "\" object")) {
    return false;
  }
  for (const gk_json *item = map->items; item < map->items + map->count; item++) {
    if (!whole_key(item)) {
      return file_fail(op, path, "a tensor's name has a zero byte after \"%.200s\"", item->key);
    }
    const char *shard = whole_text(item);
    if (is_plain_name(shard)) continue;
    return file_fail(op, path,
                     "the shard of \"%.200s\" must be a plain file name in the index's folder, "
                     "got %.200s",
                     item->key, shard && *shard ? shard : "no name");
  }
  return true;
}

gk_json *read_shard_index(op_frame *op, const char *path) {
  gk_json *index = read_json_file(op, path);
  if (check_weight_map(op, path, object_member(index, WEIGHT_MAP_KEY))) return index;
  gk_json_release(index);
  return NULL;
}

// ---- Planning a save ----

typedef struct {
  file_contents contents;
  const char *path;
} shard;

typedef struct {
  const char *index_path;
  const char *stem;  // "dir/model" for "dir/model.safetensors.index.json"
  shard *shards;
  size_t count;
  int64_t total_bytes;
} shard_plan;

static void fill_shards(shard_plan *plan, file_contents all, int64_t limit) {
  plan->total_bytes = contents_bytes(all);
  int64_t filled = 0;
  for (size_t i = 0; i < all.count; i++) {
    int64_t bytes = (int64_t)tensor_bytes(all.tensors[i].tensor);
    if (i == 0 || (filled > 0 && bytes > limit - filled)) {
      plan->shards[plan->count++].contents =
          (file_contents){&all.tensors[i], 0, all.metadata, all.source};
      filled = 0;
    }
    plan->shards[plan->count - 1].contents.count++;
    filled += bytes;
  }
}

// Tries model-00001-of-00002.safetensors and so on, with `tag` before the suffix.
static bool try_names(op_frame *op, shard_plan *plan, const char *tag) {
  for (size_t i = 0; i < plan->count && op_ok(op); i++) {
    const char *path = op_format(op, "%s-%05zu-of-%05zu%s" SAFETENSORS_SUFFIX, plan->stem, i + 1,
                                 plan->count, tag);
    if (!path || path_exists(path)) return false;
    plan->shards[i].path = path;
  }
  return true;
}

static void choose_names(op_frame *op, shard_plan *plan) {
  const char *tag = "";
  for (int attempt = 2; op_ok(op) && !try_names(op, plan, tag); attempt++) {
    tag = op_format(op, "-%d", attempt);
  }
}

static json_t *weight_map(op_frame *op, const shard_plan *plan) {
  json_t *map = json_object();
  for (const shard *s = plan->shards; s < plan->shards + plan->count; s++) {
    json_t *name = json_string(path_name(s->path));
    if (!name) file_fail(op, plan->index_path, "an index's file name must be UTF-8");
    for (size_t i = 0; i < s->contents.count; i++) {
      set_member(op, map, s->contents.tensors[i].name, json_incref(name));
    }
    json_decref(name);
  }
  return map;
}

static const char *index_text(op_frame *op, const shard_plan *plan, json_t *metadata) {
  json_t *index = json_object(), *summary = json_copy(metadata);
  set_member(op, summary, "total_size", json_integer(plan->total_bytes));
  set_member(op, index, INDEX_METADATA_KEY, summary);
  set_member(op, index, WEIGHT_MAP_KEY, weight_map(op, plan));
  const char *text = format_json(op, plan->index_path, index, JSON_INDENT(2) | JSON_SORT_KEYS);
  json_decref(index);
  return text;
}

// ---- Removing shards ----

json_t *shard_names(gk_context *cx, const char *path) {
  op_frame op = op_begin(cx, "save");  // whose failures are not the caller's
  gk_json *index = path_exists(path) ? read_shard_index(&op, path) : NULL;
  const gk_json *map = object_member(index, WEIGHT_MAP_KEY);
  json_t *names = map ? json_object() : NULL;
  for (size_t i = 0; map && i < map->count; i++) {
    set_member(&op, names, map->items[i].text, json_string(map->items[i].text));
  }
  gk_json_release(index);
  if (op_end(&op) == GK_OK) return names;
  json_decref(names);
  return NULL;
}

// Whether try_names could have made this name. An index may also list files that others rely on.
static bool is_own_shard(const char *stem, const char *name) {
  size_t length = strlen(stem);
  if (strncmp(name, stem, length) != 0 || name[length] != '-') return false;
  const char *number = name + length + 1;
  size_t digits = strspn(number, "0123456789");
  return digits >= 5 && strncmp(number + digits, "-of-", 4) == 0 &&
         ends_with(name, SAFETENSORS_SUFFIX);
}

// Takes out of `names` the shards that any index in the folder names, a backup of one included.
// False if that cannot be told, as when the checkpoint's own index cannot be read.
static bool spare_those_in_use(op_frame *op, const char *index_path, json_t *names) {
  const char *folder = path_beside(op, index_path, "."), *name;
  DIR *listing = folder ? opendir(folder) : NULL;
  if (!listing) return false;
  bool is_known = true;
  for (const struct dirent *item; (item = readdir(listing));) {
    if (!strcasestr(item->d_name, INDEX_SUFFIX)) continue;
    const char *path = path_beside(op, index_path, item->d_name);
    json_t *in_use = path ? shard_names(op->cx, path) : NULL, *unused;
    if (!in_use && strcmp(item->d_name, path_name(index_path)) == 0) is_known = false;
    json_object_foreach(in_use, name, unused) json_object_del(names, name);
    json_decref(in_use);
  }
  closedir(listing);
  return is_known && op_ok(op);
}

static void remove_shards(gk_context *cx, const char *index_path, json_t *names) {
  op_frame op = op_begin(cx, "save");
  const char *stem = checkpoint_stem(&op, path_name(index_path)), *name;
  json_t *unused;
  if (names && spare_those_in_use(&op, index_path, names)) {
    json_object_foreach(names, name, unused) {
      const char *path = is_own_shard(stem, name) ? path_beside(&op, index_path, name) : NULL;
      if (path) unlink(path);
      if (path) output_remove_leftovers(&op, path, NULL, NULL);
    }
  }
  op_end(&op);
}

typedef struct {
  gk_context *cx;
  const char *index_path;
} killed_save;

static void remove_listed_shards(void *state, const char *temporary_index) {
  const killed_save *save = state;
  json_t *names = shard_names(save->cx, temporary_index);
  remove_shards(save->cx, save->index_path, names);
  json_decref(names);
}

static void remove_killed_save(op_frame *op, const char *path) {
  leftover_hook *hook = ends_with(path, INDEX_SUFFIX) ? remove_listed_shards : NULL;
  output_remove_leftovers(op, path, hook, &(killed_save){op->cx, path});
}

void remove_killed_saves(op_frame *op, const char *path) {
  remove_killed_save(op, path);  // whose suffix may be in capitals
  const char *other;
  for (int i = 0; (other = checkpoint_version(op, path, i)); i++) {
    if (strcmp(other, path) != 0) remove_killed_save(op, other);
  }
}

// ---- Writing ----

// A temporary index with this text, which is NULL after a failure.
static output_file begin_index(op_frame *op, const char *path, const char *text) {
  if (!text) return (output_file){.descriptor = -1};
  output_file out = output_begin(op, path);
  output_write(op, &out, text, strlen(text));
  output_write(op, &out, "\n", 1);
  return out;
}

// A temporary index of shards that are about to go, if there are any.
static output_file list_old_shards(op_frame *op, const char *path, json_t *names) {
  const char *map = names ? format_json(op, path, names, 0) : NULL;
  return begin_index(op, path, map ? op_format(op, "{\"" WEIGHT_MAP_KEY "\": %s}", map) : NULL);
}

void remove_other_versions(op_frame *op, const char *path) {
  const char *other;
  for (int i = 0; (other = checkpoint_version(op, path, i)); i++) {
    if (strcmp(other, path) == 0 || !path_exists(other)) continue;
    json_t *names = ends_with(other, INDEX_SUFFIX) ? shard_names(op->cx, other) : NULL;
    output_file old_list = list_old_shards(op, other, names);
    if (op_ok(op) && system_check(op, other, "remove", unlink(other) == 0) && names) {
      remove_shards(op->cx, other, names);
    }
    output_discard(&old_list);
    json_decref(names);
  }
}

// Puts the new index in place, and removes the old one's shards.
static bool switch_over(op_frame *op, output_file *index) {
  json_t *old_names = op_ok(op) ? shard_names(op->cx, index->path) : NULL;
  output_file old_list = list_old_shards(op, index->path, old_names);
  if (output_end(op, index)) remove_shards(op->cx, index->path, old_names);
  output_discard(&old_list);
  json_decref(old_names);
  return op_ok(op);
}

static bool write_plan(op_frame *op, const shard_plan *plan, json_t *metadata) {
  output_file index = begin_index(op, plan->index_path, index_text(op, plan, metadata));
  const shard *next = plan->shards, *end = next + plan->count;
  while (next < end && write_safetensors(op, next->path, next->contents)) next++;
  if (switch_over(op, &index)) return true;
  while (next > plan->shards) unlink((--next)->path);
  return false;
}

bool write_shards(op_frame *op, const char *path, file_contents contents, int64_t shard_bytes) {
  shard_plan plan = {path, checkpoint_stem(op, path),
                     op_host_memory(op, contents.count, sizeof(shard))};
  if (!op_ok(op) || !FILE_REQUIRE(op, path, is_plain_name(path_name(path)),
                                  "an index's file name cannot hold a backslash")) {
    return false;
  }
  fill_shards(&plan, contents, shard_bytes);
  choose_names(op, &plan);
  return write_plan(op, &plan, contents.metadata);
}
