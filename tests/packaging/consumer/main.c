/* Prints the output of a checkpoint's layer for three tokens and a hidden state of zeros. */
#include <engram/engram.h>
#include <stdio.h>
#include <stdlib.h>

static void check(engram_status status) {
  if (status == ENGRAM_OK) return;
  fprintf(stderr, "%s\n", engram_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  const engram_source source = {.struct_size = sizeof source, .path = argv[argc - 1]};
  const engram_layer_options options = {.struct_size = sizeof options, .dtype = ENGRAM_FLOAT32};
  engram_layer* layer = NULL;
  engram_layer_info info = {.struct_size = sizeof info};
  check(engram_layer_load(&source, &options, &layer));
  check(engram_layer_get_info(layer, &info));

  int64_t tokens[] = {5, 17, 2};
  const int64_t shape[] = {1, 3, (int64_t)info.streams * info.width};
  float* values = calloc(3 * shape[2], sizeof(float));
  const engram_tensor ids = {.data = tokens, .dtype = ENGRAM_INT64, .rank = 2, .shape = shape};
  const engram_tensor hidden = {.data = values, .dtype = ENGRAM_FLOAT32, .rank = 3, .shape = shape};
  const engram_batch batch = {.struct_size = sizeof batch, .input_ids = &ids};
  const engram_activations in_place = {
      .struct_size = sizeof in_place, .hidden = &hidden, .out = &hidden};
  check(engram_layer_forward(layer, &batch, &in_place, NULL));

  for (int64_t i = 0; i < 3 * shape[2]; ++i) printf("%.9g\n", values[i]);
  free(values);
  engram_layer_free(layer);
  return 0;
}
