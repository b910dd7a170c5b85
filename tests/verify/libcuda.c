/* A stand-in for libcuda.so.1: the calls that share memory between nodes, with host memory.
 *
 * It fails where the simulated machine says that a real one would:
 *   no channel that this user may open          800 from cuMemCreate
 *   the knob smi is in-progress or failed       802 from cuInit
 *   no simulated IMEX answers READY             801 from the export
 *   another channel than the exporter's         800 from the import
 *   another clique, no link, or no exporter     400 from the import
 * An importer reads the exporter's bytes over TCP, so the two may be on different machines.
 *
 *   IMEXD_DRIVER_ROOT   the simulated machine
 *   POD_IP              this process's address; by default 127.0.0.1
 *   STAND_IN_IMEX       the address of this node's simulated IMEX; by default POD_IP
 *   STAND_IN_GPUS       by default 4
 *   STAND_IN_FAULT      busy, full, wrong-bytes, crash, hang-init, hang-import or hang-release
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <cuda.h>
#include <fcntl.h>
#include <glob.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define GRANULE (2u << 20)
#define MOST 4096
#define IMEX_COMMAND_PORT 50005
#define CHANNELS "/dev/nvidia-caps-imex-channels"

typedef struct {
    struct in_addr exporter, imex;
    uint16_t port, index, channel;
    char clique[50];
} Handle;
_Static_assert(sizeof(Handle) == sizeof(CUmemFabricHandle), "a handle has 64 bytes");

typedef struct {
    char *bytes; /* NULL if it is imported */
    int link;    /* to its exporter */
    int index;   /* in the exporter's table */
    int live, exported;
    unsigned readers; /* a bit for each GPU that has access */
    CUdeviceptr address;
} Memory;
typedef struct { uint32_t index, length; } Request;

static Memory memories[MOST];
static int memory_count, current_gpu = -1;
static uint16_t server_port;

static const char *variable(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static int has_fault(const char *name) { return !strcmp(variable("STAND_IN_FAULT", ""), name); }
static int gpu_count(void) { return atoi(variable("STAND_IN_GPUS", "4")); }
static const char *own_address(void) { return variable("POD_IP", "127.0.0.1"); }
static const char *imex_address(void) { return variable("STAND_IN_IMEX", own_address()); }

static void hang_if(const char *fault) {
    while (has_fault(fault)) pause();
}

static char *in_root(const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", variable("IMEXD_DRIVER_ROOT", ""), name);
    return path;
}

/* Reads to the end, and closes. The text lasts until the next call. */
static char *read_all(int descriptor) {
    static char text[1 << 20];
    size_t length = 0;
    for (ssize_t got; (got = read(descriptor, text + length, sizeof text - 1 - length)) > 0;) length += got;
    close(descriptor);
    text[length] = 0;
    return text;
}

static char *read_in_root(const char *name) { return read_all(open(in_root(name), O_RDONLY)); }

static const char *clique(void) {
    const char *mode = read_in_root("knobs/smi");
    if (!strcmp(mode, "no-fabric") || !strcmp(mode, "absent") || !strcmp(mode, "all-na")) return "";
    const char *given = read_in_root("knobs/clique");
    return *given ? given : DEFAULT_CLIQUE;
}

/* CUDA takes the lowest that it may open. */
static int channel(void) {
    int simulated = !access(in_root("simulated-kernel"), F_OK), lowest = -1;
    glob_t found;
    if (glob(simulated ? in_root("simulated-kernel" CHANNELS "/channel*") : CHANNELS "/channel*", 0, NULL, &found))
        return -1;
    for (size_t n = 0; n < found.gl_pathc; n++) {
        int number = atoi(strrchr(found.gl_pathv[n], '/') + strlen("/channel"));
        if (!access(found.gl_pathv[n], R_OK) && (lowest < 0 || number < lowest)) lowest = number;
    }
    globfree(&found);
    return lowest;
}

static int connect_to(in_addr_t host, uint16_t port) {
    struct sockaddr_in address = {AF_INET, htons(port), {host}};
    int link = socket(AF_INET, SOCK_STREAM, 0);
    if (!connect(link, (struct sockaddr *)&address, sizeof address)) return link;
    close(link);
    return -1;
}

/* Its state and version, then each line of its nodes file with that link's word. */
static char *ask_imex(void) { return read_all(connect_to(inet_addr(imex_address()), IMEX_COMMAND_PORT)); }

static int is_linked(struct in_addr peer) {
    char *rest, address[32], line_host[256], word[64];
    int id = -1, seen;
    /* Lines may be names. The journal says which ID each address has had. */
    for (char *line = strtok_r(read_in_root("journal"), "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        if (sscanf(line, "%*s connected %d %31s", &seen, address) == 2 && inet_addr(address) == peer.s_addr)
            id = seen;
    char *line = strtok_r(ask_imex(), "\n", &rest);
    for (int n = 0; line && (line = strtok_r(NULL, "\n", &rest)); n++)
        if (sscanf(line, "%255s %63s", line_host, word) == 2 && (n == id || inet_addr(line_host) == peer.s_addr))
            return !strcmp(word, "CONNECTED");
    return 0;
}

static void *serve_importer(void *argument) {
    int link = (intptr_t)argument;
    Request request;
    setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    while (recv(link, &request, sizeof request, MSG_WAITALL) == sizeof request && request.index < MOST &&
           memories[request.index].exported && request.length <= GRANULE)
        send(link, memories[request.index].bytes, request.length, MSG_NOSIGNAL);
    close(link);
    return NULL;
}

static void *serve(void *listener) {
    for (pthread_t thread;; pthread_detach(thread))
        pthread_create(&thread, NULL, serve_importer, (void *)(intptr_t)accept((intptr_t)listener, NULL, NULL));
    return NULL;
}

static void start_serving(void) {
    struct sockaddr_in address = {AF_INET, 0, {inet_addr(own_address())}};
    socklen_t length = sizeof address;
    pthread_t thread;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, length) || listen(listener, 128)) abort();
    getsockname(listener, (struct sockaddr *)&address, &length);
    server_port = ntohs(address.sin_port);
    pthread_create(&thread, NULL, serve, (void *)(intptr_t)listener);
}

static int fetch(Memory *memory, void *into, uint32_t length) {
    Request request = {memory->index, length};
    return send(memory->link, &request, sizeof request, MSG_NOSIGNAL) > 0 &&
           recv(memory->link, into, length, MSG_WAITALL) == length;
}

static Memory *mapped_at(CUdeviceptr address) {
    for (int n = memory_count - 1; n >= 0; n--)
        if (memories[n].address == address) return &memories[n];
    return NULL;
}

static Memory *accessible(CUdeviceptr address, size_t length) {
    Memory *memory = mapped_at(address);
    return memory && length <= GRANULE && current_gpu >= 0 && memory->readers >> current_gpu & 1 ? memory : NULL;
}

static CUresult add(CUmemGenericAllocationHandle *handle, Memory memory) {
    if (memory_count == MOST) return CUDA_ERROR_OUT_OF_MEMORY;
    memory.live = 1;
    memories[memory_count] = memory;
    *handle = memory_count++;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    hang_if("hang-init");
    const char *mode = read_in_root("knobs/smi");
    if (!strcmp(mode, "in-progress") || !strcmp(mode, "failed")) return CUDA_ERROR_SYSTEM_NOT_READY;
    return gpu_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = gpu_count(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { return *device = number, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current_gpu = (intptr_t)context - 1, CUDA_SUCCESS; }
CUresult cuCtxSynchronize(void) { return CUDA_SUCCESS; }
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)(intptr_t)(device + 1);
    return has_fault("busy") ? CUDA_ERROR_DEVICE_UNAVAILABLE : CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *wanted,
                                       CUmemAllocationGranularity_flags option) {
    return *size = GRANULE, CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *wanted,
                     unsigned long long flags) {
    if (size != GRANULE || wanted->requestedHandleTypes != CU_MEM_HANDLE_TYPE_FABRIC ||
        wanted->type != CU_MEM_ALLOCATION_TYPE_PINNED || wanted->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    if (channel() < 0) return CUDA_ERROR_NOT_PERMITTED;
    if (has_fault("full")) return CUDA_ERROR_OUT_OF_MEMORY;
    return add(handle, (Memory){.bytes = calloc(1, size), .link = -1});
}

CUresult cuMemExportToShareableHandle(void *into, CUmemGenericAllocationHandle index,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    if (type != CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_INVALID_VALUE;
    if (strncmp(ask_imex(), "READY ", 6)) return CUDA_ERROR_NOT_SUPPORTED;
    if (!server_port) start_serving();
    Handle handle = {{inet_addr(own_address())}, {inet_addr(imex_address())}, server_port, index, channel()};
    snprintf(handle.clique, sizeof handle.clique, "%.49s", clique());
    memcpy(into, &handle, sizeof handle);
    memories[index].exported = 1;
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *index, void *from,
                                        CUmemAllocationHandleType type) {
    Handle handle = *(Handle *)from;
    hang_if("hang-import");
    if (has_fault("crash")) raise(SIGSEGV);
    if (type != CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_INVALID_VALUE;
    if (channel() != handle.channel) return CUDA_ERROR_NOT_PERMITTED;
    if (handle.imex.s_addr != inet_addr(imex_address()) &&
        (!*handle.clique || strncmp(handle.clique, clique(), sizeof handle.clique) || !is_linked(handle.imex)))
        return CUDA_ERROR_INVALID_HANDLE;
    Memory memory = {.link = connect_to(handle.exporter.s_addr, handle.port), .index = handle.index};
    return fetch(&memory, &(char){0}, 1) ? add(index, memory) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    static CUdeviceptr next = 1ull << 40;
    return *address = next += size, CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle index,
                  unsigned long long flags) {
    if (index >= MOST || !memories[index].live || size != GRANULE) return CUDA_ERROR_INVALID_VALUE;
    return memories[index].address = address, CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *rights, size_t count) {
    Memory *memory = mapped_at(address);
    for (size_t n = 0; memory && n < count; n++) memory->readers |= !!rights[n].flags << rights[n].location.id;
    return memory ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyHtoD(CUdeviceptr address, const void *from, size_t length) {
    Memory *memory = accessible(address, length);
    if (!memory || !memory->bytes) return CUDA_ERROR_INVALID_VALUE;
    memcpy(memory->bytes, from, length);
    /* One bit, on one GPU. */
    if (has_fault("wrong-bytes") && current_gpu == gpu_count() - 1) memory->bytes[length - 1] ^= 1;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *into, CUdeviceptr address, size_t length) {
    Memory *memory = accessible(address, length);
    if (!memory) return CUDA_ERROR_INVALID_VALUE;
    if (memory->bytes) return memcpy(into, memory->bytes, length), CUDA_SUCCESS;
    return fetch(memory, into, length) ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    Memory *memory = mapped_at(address);
    return memory ? (memory->address = 0, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle index) {
    if (index >= MOST || !memories[index].live) return CUDA_ERROR_INVALID_VALUE;
    if (memories[index].exported) hang_if("hang-release");
    close(memories[index].link);
    memories[index].live = memories[index].exported = 0;
    return CUDA_SUCCESS;
}

/* The bindings find every call through this one. cuda.h renames some, such as to cuMemcpyHtoD_v2. */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
#define CALL(call) {#call, call}
    static const struct { const char *name; void *function; } calls[] = {
        CALL(cuInit), CALL(cuDriverGetVersion), CALL(cuDeviceGetCount), CALL(cuDeviceGet),
        CALL(cuDevicePrimaryCtxRetain), CALL(cuDevicePrimaryCtxRelease), CALL(cuCtxSetCurrent),
        CALL(cuCtxSynchronize), CALL(cuMemGetAllocationGranularity), CALL(cuMemCreate), CALL(cuMemRelease),
        CALL(cuMemExportToShareableHandle), CALL(cuMemImportFromShareableHandle), CALL(cuMemAddressReserve),
        CALL(cuMemAddressFree), CALL(cuMemMap), CALL(cuMemUnmap), CALL(cuMemSetAccess), CALL(cuMemcpyHtoD),
        CALL(cuMemcpyDtoH), CALL(cuGetProcAddress),
    };
    *function = NULL;
    for (size_t n = 0; n < sizeof calls / sizeof *calls; n++)
        if (!strcmp(calls[n].name, name)) *function = calls[n].function;
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
