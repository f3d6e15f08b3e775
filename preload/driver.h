/* The part of NVIDIA's driver API that we use, by its documented names, values and layouts. */
#include <stddef.h>
#include <stdint.h>

enum {
	SUCCESS = 0,
	OUT_OF_MEMORY = 2,
	NO_DEVICE = 100,
	NOT_FOUND = 500,
	NOT_READY = 600,
	CAPTURE_INVALIDATED = 901,
	CAPTURE_UNJOINED = 904,
};

#define STREAM_PER_THREAD ((void *)2)
#define CAPTURE_RELAXED 2
#define LOCATION_DEVICE 1
#define LOCATION_PART_OF_DEVICE 6 /* the low byte of its id is the device */
#define ALLOCATION_MANAGED 2
#define ARRAY_WITHOUT_MEMORY (0x40 | 0x80) /* sparse, or mapped later */

struct launch_config { unsigned grid[3], block[3], shared_bytes; void *stream; };
struct location { int type, id; };
/* Those of a pool begin alike. */
struct allocation_properties { int type, handle_types; struct location location; };
struct array_2d { size_t width, height; int format; unsigned channels; };
struct array_3d { size_t width, height, depth; int format; unsigned channels, flags; };
