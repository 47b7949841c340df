/* `runtime NAME [SHARE_MIB]`: programs of CUDA's runtime, which report as programs.py does. */
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <unistd.h>
#include <vector>

#define MUST(call)                                                                                 \
    if (cudaError_t error = call) {                                                                \
        fprintf(stderr, "%s from %s\n", cudaGetErrorName(error), #call);                           \
        exit(1);                                                                                   \
    }

constexpr size_t KIB = 1024, MIB = KIB * KIB;
constexpr unsigned COUNT = 1 << 16;

__global__ void stir(unsigned *values) {
    unsigned place = blockIdx.x * blockDim.x + threadIdx.x;
    values[place] = values[place] * 31 + place;
}

/* Launches, a graph that allocates, and a copy, all on the thread's default stream or its own. */
static void work(unsigned *sum, bool own_stream) {
    cudaStream_t stream = 0, capturing;
    cudaGraph_t graph;
    cudaGraphExec_t made;
    unsigned *values, *scratch;
    std::vector<unsigned> copy(COUNT);
    if (own_stream)
        MUST(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    MUST(cudaMallocAsync(&values, COUNT * sizeof *values, stream));
    MUST(cudaMemsetAsync(values, 0, COUNT * sizeof *values, stream));
    for (int i = 0; i < 2000; i++)
        stir<<<COUNT / 256, 256, 0, stream>>>(values);
    MUST(cudaStreamCreateWithFlags(&capturing, cudaStreamNonBlocking));
    MUST(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeThreadLocal));
    MUST(cudaMallocAsync(&scratch, 8 * MIB, capturing));
    stir<<<COUNT / 256, 256, 0, capturing>>>(scratch);
    stir<<<COUNT / 256, 256, 0, capturing>>>(values);
    MUST(cudaFreeAsync(scratch, capturing));
    MUST(cudaStreamEndCapture(capturing, &graph));
    MUST(cudaGraphInstantiate(&made, graph));
    for (int i = 0; i < 100; i++)
        MUST(cudaGraphLaunch(made, stream));
    MUST(cudaMemcpyAsync(copy.data(), values, COUNT * sizeof *values, cudaMemcpyDefault, stream));
    MUST(cudaFreeAsync(values, stream));
    MUST(cudaStreamSynchronize(stream));
    for (unsigned value : copy)
        *sum = *sum * 3 + value;
}

/* Each takes a block that the driver keeps less neatly than its size suggests, and gives that. */
static cudaError_t take(const char *name, size_t *bytes) {
    static unsigned turn;
    void *block;
    cudaArray_t array;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    if (!strcmp(name, "small"))
        return cudaMalloc(&block, *bytes = 700 * KIB);
    if (!strcmp(name, "mixed"))
        return cudaMalloc(&block, *bytes = 1 + ++turn * 2654435761u % (3 * MIB));
    if (!strcmp(name, "ordered"))
        return cudaMallocAsync(&block, *bytes = 17 * MIB, 0);
    if (!strcmp(name, "arrays")) {
        *bytes = 32769 * 3 * sizeof(float);
        return cudaMallocArray(&array, &format, 32769, 3);
    }
    return cudaMalloc(&block, *bytes = 64 * MIB);
}

int main(int count, char **words) {
    unsigned sums[5] = {};
    work(&sums[4], false);
    MUST(cudaDeviceReset());
    std::vector<std::thread> threads;
    for (unsigned i = 0; i < 4; i++)
        threads.emplace_back(work, &sums[i], i % 2);
    for (std::thread &thread : threads)
        thread.join();
    cudaError_t refusal = cudaSuccess;
    size_t share = count > 2 ? atol(words[2]) * MIB : 0;
    for (size_t held = 0, bytes; share && held <= share && !refusal; held += bytes)
        refusal = take(words[1], &bytes);
    usleep(500000);
    printf("{\"results\": [%u, %u, %u, %u, %u], \"refusal\": \"%s\"}\n", sums[0], sums[1], sums[2],
           sums[3], sums[4], cudaGetErrorString(refusal));
}
