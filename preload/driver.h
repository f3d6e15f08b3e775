/* The part of NVIDIA's driver API that we use, by its documented names, values and layouts. */
#include <stddef.h>
#include <stdint.h>

enum {
	SUCCESS = 0,
	INVALID_VALUE = 1,
	OUT_OF_MEMORY = 2,
	NO_DEVICE = 100,
	INVALID_CONTEXT = 201,
	INVALID_HANDLE = 400,
	NOT_FOUND = 500,
	NOT_READY = 600,
	PEER_ACCESS_IS_ON = 704,
	CONTEXT_DESTROYED = 709,
	CAPTURE_INVALIDATED = 901,
	CAPTURE_UNJOINED = 904,
	UNKNOWN_ERROR = 999,
};

enum { HAS_FILE_HANDLES = 103, HAS_RDMA_HANDLES = 110, NEAREST_NUMA_NODE = 134, HAS_HOST_HANDLES = 141 };
enum { POINTER_CONTEXT = 1, POINTER_P2P_TOKENS = 5, POINTER_HAS_LEGACY_IPC = 10, POINTER_RANGE_START, POINTER_RANGE_SIZE };

#define STREAM_PER_THREAD ((void *)2)
#define CAPTURE_RELAXED 2
#define LOCATION_DEVICE 1
#define LOCATION_PART_OF_DEVICE 6 /* the low byte of its id is the device */
#define LOCATION_NUMA_NODE 3
#define HANDLE_IS_FILE 1
#define READ_AND_WRITE 3
#define ALLOCATION_PINNED 1
#define ALLOCATION_MANAGED 2
#define ARRAY_WITHOUT_MEMORY (0x40 | 0x80) /* sparse, or mapped later */

struct launch_config { unsigned grid[3], block[3], shared_bytes; void *stream; };
struct location { int type, id; };
/* Those of a pool begin alike. */
struct allocation_properties { int type, handle_types; struct location location; };
struct handle_properties { struct allocation_properties of; void *windows; unsigned char compression, rdma, more[6]; };
struct access { struct location location; int flags; };
struct ipc_handle { char bytes[64]; };
struct array_2d { size_t width, height; int format; unsigned channels; };
struct array_3d { size_t width, height, depth; int format; unsigned channels, flags; };
