// Programs choose a reader by a file's ending, so gk never writes one format under another's.
#include "io/formats.h"

// Each ending has a space on both sides.
static const char KNOWN_ENDINGS[] =
    // weights
    " safetensors pt pth pt2 ptl pte bin ckpt distcp gguf ggml onnx ort pb tflite keras"
    " mlmodel nemo engine t7 caffemodel pdparams msgpack pkl pickle joblib dill"
    // arrays and tables
    " npy npz h5 hdf hdf5 nc mat mtx fits zarr rds rdata parquet arrow feather orc avro tfrecord"
    " db sqlite sqlite3 xls xlsx ods"
    // text
    " txt csv tsv json jsonl ndjson yaml yml toml ini xml html htm md tex lua py ipynb sh"
    // pictures, documents and sound
    " svg svgz png jpg jpeg gif bmp tif tiff webp avif heic ico ppm pgm pbm exr"
    " pdf ps eps doc docx pptx wav mp3 flac ogg mp4 avi"
    // archives
    " zip tar gz tgz bz2 xz zst lz4 7z rar ";

static const struct {
  const char *name, *usual_ending, *endings;
} FORMATS[] = {
    [GK_FORMAT_NPY] = {"one tensor is saved as npy", ".npy", " npy "},
    [GK_FORMAT_SAFETENSORS] = {"named tensors are saved as safetensors", ".safetensors",
                               " safetensors ckpt "},  // which names a checkpoint in no one format
    [GK_FORMAT_NPZ] = {"the tensors are saved as npz", ".npz", " npz zip "},
    [GK_FORMAT_SVG] = {"the picture is SVG", ".svg", " svg xml html htm "},
    [GK_FORMAT_PNG] = {"the picture is PNG", ".png", " png "},
    [GK_FORMAT_CSV] = {"the table is CSV", ".csv", " csv tsv txt "},
    [GK_FORMAT_JSON] = {"the text is JSON", ".json", " json jsonl ndjson ipynb txt "},
    [GK_FORMAT_TRACE] = {"the trace is JSON", ".json", " json "},
};

// For a caller of gk.save who wanted the format that the ending names.
static const char *advice(const char *word, gk_file_format format) {
  static const char *const writers[][2] = {
      {" npz ", ", or save {name = tensor} for npz"},
      {" csv tsv ", ", or use gk.csv.save"},
      {" png ", ", or use gk.png.save"},
  };
  for (size_t i = 0; i < sizeof writers / sizeof *writers; i++) {
    bool is_general = format == GK_FORMAT_NPY || format == GK_FORMAT_SAFETENSORS;
    if (is_general && strstr(writers[i][0], word)) return writers[i][1];
  }
  return "";
}

bool check_ending(op_frame *op, const char *path, gk_file_format format) {
  const char *dot = strrchr(path_name(path), '.');
  char *word = dot && !strchr(dot, ' ') ? op_format(op, " %s ", dot + 1) : NULL;
  if (!word) return op_ok(op);
  for (char *at = word; *at; at++) *at = *at >= 'A' && *at <= 'Z' ? (char)(*at - 'A' + 'a') : *at;
  return OP_REQUIRE(op, !strstr(KNOWN_ENDINGS, word) || strstr(FORMATS[format].endings, word),
                    "%.400s has the ending of another format, %s, but %s; end the name in %s%s",
                    path, dot, FORMATS[format].name, FORMATS[format].usual_ending,
                    advice(word, format));
}

gk_status gk_check_ending(gk_context *cx, const char *what, const char *path,
                          gk_file_format format) {
  op_frame op = op_begin(cx, what);
  check_ending(&op, path, format);
  return op_end(&op);
}
