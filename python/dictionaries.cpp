// Lockstep compares every module's dictionaries at each turn, which takes too long in Python.

#include "conversions.h"

namespace overspill::python {
namespace {

/// Compares addresses, since a tensor's `==` would compute.
bool has_same_items(const nb::dict& first, const nb::dict& second) {
  if (first.size() != second.size()) return false;
  Py_ssize_t place = 0;
  Py_ssize_t other_place = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  PyObject* other_key = nullptr;
  PyObject* other_value = nullptr;
  while (PyDict_Next(first.ptr(), &place, &key, &value) != 0 &&
         PyDict_Next(second.ptr(), &other_place, &other_key, &other_value) != 0) {
    if (key != other_key || value != other_value) return false;
  }
  return true;
}

std::vector<std::size_t> differing_dicts(const nb::list& dicts, const nb::list& originals,
                                         std::vector<std::size_t> numbers) {
  const auto at = [](const nb::list& list, std::size_t number) {
    if (number >= list.size()) throw nb::index_error();
    return nb::cast<nb::dict>(list[number]);
  };
  std::erase_if(numbers, [&](std::size_t number) {
    return has_same_items(at(dicts, number), at(originals, number));
  });
  return numbers;
}

}  // namespace

void bind_dictionaries(nb::module_& m) {
  m.def("differing_dicts", differing_dicts);
}

}  // namespace overspill::python
