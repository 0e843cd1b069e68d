// The one file that is compiled against torch. It turns every entry of a kernel library into a Python function, which
// passes tensors as pointers and runs on their device and its current stream.
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>

#include "interface.h"

namespace py = pybind11;
using namespace hotrow;

namespace {

Element element_of(at::ScalarType type) {
    switch (type) {
        case at::kFloat: return Element::float32;
        case at::kBFloat16: return Element::bfloat16;
        case at::kHalf: return Element::float16;
        case at::kInt: return Element::int32;
        case at::kLong: return Element::int64;
        default: return Element::other;
    }
}

struct Call {
    const Entry* entry;
    c10::DeviceType device_type;
    std::optional<c10::Device> device;

    std::string describe(size_t position) const {
        return "argument " + std::to_string(position) + " of " + entry->name;
    }

    Argument tensor(size_t position, PyObject* object) {
        if (!THPVariable_Check(object)) throw py::type_error(describe(position) + " must be a tensor or None");
        const at::Tensor& tensor = THPVariable_Unpack(object);
        if (tensor.device().type() == device_type && (!device || *device == tensor.device())) {
            device = tensor.device();
        } else if (!tensor.is_cpu() || (tensor.numel() && !tensor.is_pinned())) {
            throw py::value_error(describe(position) + " is on " + tensor.device().str() +
                                  ", out of the kernel's reach");
        }
        if (tensor.is_neg() || tensor.is_conj() || (entry->kinds[position] == ARRAY && !tensor.is_contiguous()))
            throw py::value_error(describe(position) + " must be contiguous, and no lazy negation or conjugate");
        return {tensor.data_ptr(),     tensor.numel(),          0,           element_of(tensor.scalar_type()),
                tensor.sizes().data(), tensor.strides().data(), tensor.dim()};
    }

    Argument convert(size_t position, PyObject* object) {
        Argument argument{nullptr, 0, 0, Element::other, nullptr, nullptr, 0};
        const char kind = entry->kinds[position];
        if (kind == INTEGER) {
            argument.integer = PyLong_AsLongLong(object);
        } else if (kind == REAL) {
            argument.real = PyFloat_AsDouble(object);
        } else if (kind == HOST_BYTES) {
            Py_buffer view;
            if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) == 0) {
                argument.data = view.buf, argument.integer = view.len;
                PyBuffer_Release(&view);  // the caller's tuple keeps the memory alive
            }
        } else if (kind == POINTER && PyLong_Check(object)) {
            argument.data = PyLong_AsVoidPtr(object);
        } else if (object != Py_None) {
            argument = tensor(position, object);
        }
        if (PyErr_Occurred()) throw py::error_already_set();
        return argument;
    }
};

int64_t run(const Library* library, Call call, const py::args& given) {
    const size_t count = std::strlen(call.entry->kinds);
    if (given.size() != count)
        throw py::type_error(std::string(call.entry->name) + " takes " + std::to_string(count) + " arguments");
    Argument arguments[MOST_ARGUMENTS];
    for (size_t i = 0; i < count; ++i) arguments[i] = call.convert(i, PyTuple_GET_ITEM(given.ptr(), i));

    py::gil_scoped_release released;
    const c10::impl::VirtualGuardImpl runtime(call.device_type);
    const c10::Device device = call.device ? *call.device : runtime.getDevice();
    const c10::DeviceGuard guard(device);
    void* stream = device.is_cpu() ? nullptr : runtime.getStream(device).native_handle();
    int64_t result = 0;
    if (const char* error = library->run(call.entry, arguments, device.index(), stream, &result))
        throw std::runtime_error(std::string("hotrow's CUDA function ") + call.entry->name + " failed: " + error);
    return result;
}

// The library's device type, why it cannot run or None, and its functions by name. One more of those tells the
// current stream of a device from any other, far sooner than torch makes a Stream.
py::tuple open_library(const std::string& path) {
    void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* symbol = handle ? dlsym(handle, "hotrow_library") : nullptr;
    if (!symbol) throw py::import_error(dlerror());
    const Library* library = reinterpret_cast<const Library* (*)()>(symbol)();
    const c10::DeviceType device_type = c10::Device(library->device_type).type();
    py::dict functions;
    for (const Entry* entry = library->entries; entry; entry = entry->next) {
        const Call call{entry, device_type, std::nullopt};
        functions[entry->name] =
            py::cpp_function([=](const py::args& given) { return run(library, call, given); }, py::name(entry->name));
    }
    functions["stream_number"] = py::cpp_function([=](c10::DeviceIndex index) {
        return c10::impl::VirtualGuardImpl(device_type).getStream({device_type, index}).id();
    });
    return py::make_tuple(library->device_type, library->probe(), functions);
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("open_library", &open_library); }
