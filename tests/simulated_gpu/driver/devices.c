/* The driver's calls for starting up, devices, contexts and error names. */
#include "tests/simulated_gpu/driver/memory.h"

#include <stdio.h>

CUresult cuInit(unsigned flags) {
    ENTER(NEEDS_NOTHING);
    if (flags)
        FAULT("the flags must be 0");
    read_settings();
    for (int i = 0; i < MAX_DEVICES; i++)
        gpu.devices[i].index = i;
    gpu.initialized = gpu.settings.devices > 0;
    return gpu.initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) {
    ENTER(NEEDS_NOTHING);
    read_settings();
    *version = gpu.settings.driver_version;
    return CUDA_SUCCESS;
}

/* NVRTC calls this in any driver that it finds, and carries on when it fails. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    (void)id;
    *table = NULL;
    return CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult describe_error(CUresult error, bool by_name, const char **text) {
#define ROW(code, meaning) {code, #code, meaning}
    static const struct {
        CUresult code;
        const char *name, *meaning;
    } errors[] = {
        ROW(CUDA_SUCCESS, "no error"),
        ROW(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
        ROW(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
        ROW(CUDA_ERROR_NOT_INITIALIZED, "the driver is not initialized"),
        ROW(CUDA_ERROR_NO_DEVICE, "there is no device"),
        ROW(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
        ROW(CUDA_ERROR_INVALID_IMAGE, "the kernel image is invalid"),
        ROW(CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image suits the device"),
        ROW(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the PTX is newer than the driver"),
        ROW(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
        ROW(CUDA_ERROR_NOT_READY, "device not ready"),
        ROW(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
        ROW(CUDA_ERROR_UNKNOWN, "unknown error"),
    };
#undef ROW
    *text = NULL;
    for (int i = 0; i < COUNT_OF(errors); i++)
        if (errors[i].code == error)
            *text = by_name ? errors[i].name : errors[i].meaning;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    return describe_error(error, true, name);
}

CUresult cuGetErrorString(CUresult error, const char **meaning) {
    return describe_error(error, false, meaning);
}

#define ENTER_FOR(device)                                                                          \
    ENTER(NEEDS_INIT);                                                                             \
    if ((device) < 0 || (device) >= gpu.settings.devices)                                          \
    return CUDA_ERROR_INVALID_DEVICE

CUresult cuDeviceGetCount(int *count) {
    ENTER(NEEDS_INIT);
    *count = gpu.settings.devices;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER_FOR(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    ENTER_FOR(device);
    snprintf(name, (size_t)length, "Simulated GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    ENTER_FOR(device);
    *bytes = gpu.settings.memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER_FOR(device);
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        *value = gpu.settings.architecture / 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        *value = gpu.settings.architecture % 10;
    else
        FAULT("attribute %d is not simulated", attribute);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER_FOR(device);
    gpu.used = true;
    *context = &gpu.devices[device];
    (*context)->retains++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER_FOR(device);
    Device *context = &gpu.devices[device];
    if (!context->retains)
        FAULT("the context of device %d is not retained", device);
    if (--context->retains == 0) {
        release_memory_of(context);
        context->peers = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER_FOR(device);
    *can = peer != device;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    if (flags || peer == current_device() || !peer->retains)
        FAULT("the flags must be 0, and the peer another context that is retained");
    if (current_device()->peers & 1U << peer->index)
        return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    current_device()->peers |= 1U << peer->index;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER(NEEDS_INIT);
    *context = current_device();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER(NEEDS_INIT);
    set_current_device(context);
    return CUDA_SUCCESS;
}
