/* The rows of a layer's table as they are stored, for moving them between ranks while they are
 * still small. engram/table.h has the same for a table.
 *
 * A stored row is its codes, then its scales and its biases if the format has them, without gaps:
 * table_bytes / table_rows bytes. A row of zero bytes dequantizes to zeros. */
#ifndef ENGRAM_STORED_ROWS_H
#define ENGRAM_STORED_ROWS_H

#include "engram/layer.h"

/* out: row_ids' shape plus (bytes of a row), uint8. Zeros for the id -1 and for rows that are not
 * held. */
ENGRAM_API engram_status engram_layer_lookup_stored(engram_layer* layer,
                                                    const engram_tensor* row_ids,
                                                    const engram_tensor* out, engram_stream stream);

/* Gives what engram_layer_lookup would, from the stored rows of any range of this table.
 * out: stored's shape with (row_width) as its last axis, in the layer's dtype. */
ENGRAM_API engram_status engram_layer_dequantize(engram_layer* layer, const engram_tensor* stored,
                                                 const engram_tensor* out, engram_stream stream);

#endif
