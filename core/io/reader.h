// The inside of a gk_reader. reader.c opens one and lists its names, and reader_tensors.c describes
// and reads its tensors.
#ifndef GK_IO_READER_H
#define GK_IO_READER_H

#include "io/archive.h"
#include "io/formats.h"

typedef struct {
  const char *name;
  const char *shard;  // its file's name, if there is an index
  tensor_file *file;
  bool is_part;   // of a sparse tensor, a layout or a pair
  size_t member;  // its number, if there is an archive
} entry;

// What callers see: the entries, with each sparse tensor and layout in the place of its parts. A
// reader that joins pairs does the same for quantised tensors.
typedef struct {
  const char *name;
  const char *form;             // NULL for a tensor
  const entry *codes, *scales;  // of a pair
  char *own_name;               // to be freed
} listed;

struct gk_reader {
  char *path;
  char *passed_over;  // another version of the checkpoint in the folder that was opened
  bool is_npy, joins_pairs;
  gk_json *index;
  archive *archive;
  json_t *metadata;
  size_t count, file_count, listed_count;
  entry *entries;
  listed *list;
  tensor_file *files;
  tensor_file *current;  // the only one that holds a descriptor, however many shards there are
};

// NULL if there is none.
entry *find_entry(const gk_reader *r, const char *name);
const listed *find_listed(const gk_reader *r, const char *name);

// Makes the entry's file the current one.
bool use_file_of(op_frame *op, gk_reader *r, const entry *e);

#endif
