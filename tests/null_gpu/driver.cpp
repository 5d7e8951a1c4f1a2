// A GPU that runs no kernel. It is preloaded in the place of CUDA, cuBLAS, cuDNN and NCCL, so that the real host code
// of torch's CUDA build runs on top of it. Every call of those libraries that is not defined here returns success.
//
// The host cannot touch the device's memory: a read or a write there ends the process, as on a real card. What the host
// uploads can be read back until the next kernel is launched, and everything else reads as zeros. With NULL_GPU_VALUES=1
// the memory is real instead, for interpreter.py.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>
#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace {

// In the order of KINDS in device.py.
enum Kind { ATEN, TRITON, MATMUL, CUDNN, COLLECTIVE, COPY, WAIT, SPLIT, UNALIGNED, CUDNN_PLAN, NONBLOCKING, KINDS };
using Listener = void (*)(int kind, const char* name, size_t size);
struct Area {
  size_t size;
  cudaMemoryType type;
};
struct State {
  std::mutex lock;
  std::map<const char*, Area> areas;
  std::map<const void*, std::string> uploads;
  std::map<const void*, const char*> kernel_names;
};

constexpr size_t TOTAL_BYTES = size_t{81559} << 20, PAGE_BYTES = 4096, KEPT_UPLOAD_BYTES = 1 << 20;
constexpr size_t UNWRITTEN_BYTES = 1 << 22;  // A larger download touches no page, so offloaded state takes no RAM.
std::atomic<long> counts[KINDS], handles{4096};
std::atomic<long> used_bytes;  // Below 0 if a test has made the card larger.
std::atomic<bool> has_uploads;
Listener listener;
bool started, forked;
thread_local cudaError_t last_error;
thread_local struct {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
} pushed;

State& state() {
  static auto* made = new State;  // Never destroyed, since torch frees memory as the process ends.
  return *made;
}

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

int capability() {
  static int found = setting("NULL_GPU_SM", 90);
  return found;
}

bool keeps_values() {
  static bool found = setting("NULL_GPU_VALUES", 0);
  return found;
}

int processors() { return capability() == 75 ? 40 : capability() == 80 ? 108 : capability() == 89 ? 128 : 132; }

size_t shared_bytes() {
  return capability() == 75 ? 65536 : capability() == 80 ? 166912 : capability() == 89 ? 101376 : 232448;
}

// As with the real driver, a fork of a process that has started it cannot use it. torch calls this several times
// for each launch, so it must make no system call, which would count as the host's time.
bool start() {
  if (!started) pthread_atfork(nullptr, nullptr, [] { forked = true; });
  started = true;
  return !forked;
}

void note(Kind kind, const char* name, size_t size = 0) {
  counts[kind]++;
  if (kind <= CUDNN && has_uploads.exchange(false)) {
    std::lock_guard held(state().lock);
    state().uploads.clear();
  }
  if (listener) listener(kind, name, size);
}

template <class Handle>
Handle fresh() {
  return reinterpret_cast<Handle>(handles += 16);
}

void* take(size_t size, cudaMemoryType type) {
  int access = type == cudaMemoryTypeHost || keeps_values() ? PROT_READ | PROT_WRITE : PROT_NONE;
  void* made = mmap(nullptr, size + PAGE_BYTES, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  std::lock_guard held(state().lock);
  state().areas[static_cast<char*>(made)] = {size, type};
  return made;
}

size_t give_back(void* pointer) {
  std::lock_guard held(state().lock);
  auto area = state().areas.extract(static_cast<char*>(pointer));
  if (!area) return 0;
  munmap(pointer, area.mapped().size + PAGE_BYTES);
  return area.mapped().size;
}

cudaMemoryType type_of(const void* pointer) {
  std::lock_guard held(state().lock);
  auto area = state().areas.upper_bound(static_cast<const char*>(pointer));
  if (area == state().areas.begin()) return cudaMemoryTypeUnregistered;
  --area;
  return pointer <= area->first + area->second.size ? area->second.type : cudaMemoryTypeUnregistered;
}

bool reserve(size_t size) { return used_bytes + long(size) <= long(TOTAL_BYTES) && (used_bytes += size, true); }

int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxGridDimX: return INT_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return processors();
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_bytes() + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared_bytes();
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

bool fits(dim3 grid, dim3 block, size_t shared) {
  bool has_grid = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535;
  return has_grid && block.x * block.y * block.z <= 1024 && shared <= shared_bytes();
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, size_t shared) {
  note(ATEN, listener ? state().kernel_names[kernel] : nullptr);
  return fits(grid, block, shared) ? cudaSuccess : last_error = cudaErrorInvalidConfiguration;
}

int succeed() { return 0; }

}  // namespace

struct ncclComm {
  int size, rank;
};

extern "C" {

long null_gpu_count(int kind) { return counts[kind]; }
void null_gpu_listen(Listener own) { listener = own; }
void null_gpu_occupy(long size) { used_bytes += size; }

// The runtime: kernels.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  state().kernel_names[kernel] = name;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared_bytes, *stream = pushed.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) { return *handle = kernel, cudaSuccess; }
cudaError_t __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void**, size_t shared) {
  return launch(kernel, grid, block, shared);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t) {
  return launch(kernel, grid, block, shared);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  return launch(kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->maxThreadsPerBlock = 1024, found->numRegs = 32;
  found->ptxVersion = found->binaryVersion = capability() == 89 ? 86 : capability();
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return *blocks = 2, cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}

// The runtime: the device and its errors.

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t) { return "null GPU"; }
const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInitializationError) return "initialization error";
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}
cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, start() ? cudaSuccess : cudaErrorInitializationError; }
cudaError_t cudaGetDevice(int* index) { return *index = 0, start() ? cudaSuccess : cudaErrorInitializationError; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return *value = attribute(which), cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int) {
  *found = {};
  snprintf(found->name, sizeof found->name, "Null GPU sm_%d", capability());
  found->major = capability() / 10, found->minor = capability() % 10;
  found->totalGlobalMem = TOTAL_BYTES, found->multiProcessorCount = processors(), found->warpSize = 32;
  found->maxThreadsPerBlock = found->maxThreadsDim[0] = found->maxThreadsDim[1] = 1024, found->maxThreadsDim[2] = 64;
  found->maxThreadsPerMultiProcessor = 2048, found->maxBlocksPerMultiProcessor = 32;
  found->maxGridSize[0] = INT_MAX, found->maxGridSize[1] = found->maxGridSize[2] = 65535;
  found->sharedMemPerBlock = 49152, found->sharedMemPerBlockOptin = shared_bytes();
  found->sharedMemPerMultiprocessor = shared_bytes() + 1024;
  found->regsPerBlock = found->regsPerMultiprocessor = 65536;
  found->l2CacheSize = 50 << 20, found->memoryBusWidth = 5120;
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The runtime: memory.

cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (!reserve(size)) return last_error = cudaErrorMemoryAllocation;
  return *pointer = take(size, cudaMemoryTypeDevice), cudaSuccess;
}
cudaError_t cudaFree(void* pointer) { return used_bytes -= give_back(pointer), cudaSuccess; }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return *pointer = take(size, cudaMemoryTypeHost), cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) { return give_back(pointer), cudaSuccess; }
cudaError_t cudaHostRegister(void*, size_t, unsigned) { return cudaSuccess; }
cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *total = TOTAL_BYTES, *free = TOTAL_BYTES - used_bytes, cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  *found = {};
  found->type = type_of(pointer), found->devicePointer = found->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  note(COPY, "memcpy", size);
  if (keeps_values()) {
    memmove(target, source, size);
  } else if (kind == cudaMemcpyHostToDevice && size <= KEPT_UPLOAD_BYTES) {
    std::lock_guard held(state().lock);
    state().uploads[target].assign(static_cast<const char*>(source), size);
    has_uploads = true;
  } else if (kind == cudaMemcpyDeviceToHost && size < UNWRITTEN_BYTES) {
    std::lock_guard held(state().lock);
    memset(target, 0, size);
    if (auto upload = state().uploads.find(source); upload != state().uploads.end())
      upload->second.copy(static_cast<char*>(target), size);
  }
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  note(WAIT, "cudaMemcpy");
  return cudaMemcpyAsync(target, source, size, kind, nullptr);
}
cudaError_t cudaMemsetAsync(void*, int, size_t size, cudaStream_t) { return note(ATEN, "memset", size), cudaSuccess; }

// The runtime: streams and events.

cudaError_t cudaDeviceSynchronize() { return note(WAIT, "cudaDeviceSynchronize"), cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return note(WAIT, "cudaStreamSynchronize"), cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return note(WAIT, "cudaEventSynchronize"), cudaSuccess; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return *stream = fresh<cudaStream_t>(), cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return *event = fresh<cudaEvent_t>(), cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* time_ms, cudaEvent_t, cudaEvent_t) { return *time_ms = 5, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

// The driver, for Triton and for the allocator's expandable segments.

CUresult cuInit(unsigned) { return start() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** words) { return *words = "null GPU", CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) {
  return *count = 1, started && !forked ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}
CUresult cuDeviceGet(CUdevice* device, int) { return *device = 0, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return *value = attribute(which), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return *flags = 0, *active = started, CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = reinterpret_cast<CUcontext>(64), CUDA_SUCCESS; }
CUresult cuModuleLoad(CUmodule* module, const char*) { return *module = fresh<CUmodule>(), CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return *module = fresh<CUmodule>(), CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  return *kernel = reinterpret_cast<CUfunction>(strdup(name)), CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(value) = pointer;
  return type_of(reinterpret_cast<void*>(pointer)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuLaunchKernel(
    CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned, unsigned shared,
    CUstream, void**, void**) {
  note(TRITON, reinterpret_cast<char*>(kernel));
  return fits({x, y, z}, {threads}, shared) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void**) {
  return cuLaunchKernel(
      kernel, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, 1, 1, config->sharedMemBytes,
      nullptr, nullptr, nullptr);
}
CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t size, size_t, CUdeviceptr, unsigned long long) {
  return *pointer = reinterpret_cast<CUdeviceptr>(take(size, cudaMemoryTypeDevice)), CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr pointer, size_t) {
  return give_back(reinterpret_cast<void*>(pointer)), CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*, unsigned long long) {
  return reserve(size) ? (*handle = size, CUDA_SUCCESS) : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return used_bytes -= handle, CUDA_SUCCESS; }
CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return *size = 2 << 20, CUDA_SUCCESS;
}
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 1, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** handle) { return *handle = fresh<void*>(), 0; }
int nvmlDeviceGetName(void*, char* name, unsigned size) { return snprintf(name, size, "NVIDIA Null GPU"), 0; }
int nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
  return *major = capability() / 10, *minor = capability() % 10, 0;
}

// cuBLAS. Its fast kernels need every row to begin at a multiple of 16 bytes.

int cublasCreate_v2(void** handle) { return *handle = fresh<void*>(), 0; }
int cublasLtCreate(void** handle) { return *handle = fresh<void*>(), 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}
int cublasLtMatrixLayoutCreate(void**, cudaDataType type, uint64_t, uint64_t, int64_t stride) {
  if (type == CUDA_R_16BF && stride % 8) note(UNALIGNED, "cublasLtMatmul", stride);
  return 0;
}
int cublasLtMatmul() { return note(MATMUL, "cublasLtMatmul"), 0; }
int cublasSgemm_v2() { return note(MATMUL, "cublasSgemm"), 0; }
int cublasSgemmStridedBatched() { return note(MATMUL, "cublasSgemmStridedBatched"), 0; }
int cublasGemmStridedBatchedEx() { return note(MATMUL, "cublasGemmStridedBatchedEx"), 0; }
int cublasGemmEx(
    void*, int, int, int, int, int, void*, size_t left, int, int left_stride, size_t right, int, int right_stride,
    void*, size_t out, cudaDataType out_type, int out_stride) {
  if ((left_stride | right_stride) % 8 || out_stride % (out_type == CUDA_R_32F ? 4 : 8) || (left | right | out) % 16)
    note(UNALIGNED, "cublasGemmEx");
  return note(MATMUL, "cublasGemmEx"), 0;
}

// cuDNN. Its front end is part of torch, and checks a graph for real. Here every graph has one engine.

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return *handle = fresh<cudnnHandle_t>(), CUDNN_STATUS_SUCCESS; }
size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDA_VERSION; }
const char* cudnnGetErrorString(cudnnStatus_t) { return "null GPU"; }
cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int* value) {
  *value = which == MAJOR_VERSION ? CUDNN_MAJOR : which == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* descriptor) {
  if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) note(CUDNN_PLAN, "cudnnPlan");
  return *descriptor = fresh<cudnnBackendDescriptor_t>(), CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendGetAttribute(
    cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t wanted,
    int64_t* count, void* values) {
  bool engines = name == CUDNN_ATTR_ENGINEHEUR_RESULTS;
  size_t number_bytes = type == CUDNN_TYPE_INT64 ? 8 : type == CUDNN_TYPE_INT32 ? 4 : 0;
  if (count) *count = engines || number_bytes;
  if (values && wanted) memset(values, 0, number_bytes);
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
  return note(CUDNN, "cudnnExecute"), CUDNN_STATUS_SUCCESS;
}

// NCCL. Nothing travels, and a collective's size is that of a rank's own part.

static ncclResult_t collective(const char* operation, size_t count, ncclDataType_t type) {
  const char* dtype = type == ncclBfloat16 ? "bf16" : type == ncclFloat32 ? "fp32" : "other";
  char name[48] = "";
  if (listener) snprintf(name, sizeof name, "%s %s", operation, dtype);
  return note(COLLECTIVE, name, count), ncclSuccess;
}
ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "null GPU"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId, int rank, ncclConfig_t* config) {
  if (!config->blocking) note(NONBLOCKING, "ncclCommInitRankConfig");
  return *made = new ncclComm{size, rank}, ncclSuccess;
}
ncclResult_t ncclCommInitRankScalable(ncclComm_t* made, int size, int rank, int, ncclUniqueId*, ncclConfig_t* config) {
  return ncclCommInitRankConfig(made, size, {}, rank, config);
}
ncclResult_t ncclCommSplit(ncclComm_t, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  note(SPLIT, "ncclCommSplit");
  return *made = color < 0 ? nullptr : new ncclComm{0, key}, ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  return comm ? *error = ncclSuccess : ncclInvalidArgument;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclAllGather(const void*, void*, size_t count, ncclDataType_t type, ncclComm_t, cudaStream_t) {
  return collective("all_gather", count, type);
}
ncclResult_t ncclAllReduce(
    const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t, cudaStream_t) {
  return collective("all_reduce", count, type);
}
ncclResult_t ncclReduceScatter(
    const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t, cudaStream_t) {
  return collective("reduce_scatter", count, type);
}
ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t type, int, ncclComm_t, cudaStream_t) {
  return collective("send", count, type);
}
ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t type, int, ncclComm_t, cudaStream_t) {
  return collective("recv", count, type);
}

}  // extern "C"
