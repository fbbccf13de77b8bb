#pragma once

// Records (structs with HERMITFS_FIELDS) as Protocol Buffers. A member is an integer, bool, enum,
// string, RelPath or record, or an optional or vector of one. A number, string or vector by itself
// is encoded as a record with that one member. Decoding takes hostile bytes: it allocates only for
// what is really there. Enum values are not checked.

#include <optional>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>
#include <string>
#include <vector>

#include "base/fields.h"
#include "base/rel_path.h"
#include "base/result.h"

namespace hermitfs {

// Vector items in one encoded record, at all depths together.
inline constexpr size_t kMaxRecordItems = 65536;

template <class T>
std::string encode(const T& record);

namespace codec_detail {

template <class T, template <class...> class Template>
inline constexpr bool kIs = false;
template <template <class...> class Template, class... Args>
inline constexpr bool kIs<Template<Args...>, Template> = true;

template <class T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;

template <class T>
auto fields_of(T& record) {
  using Type = std::remove_const_t<T>;
  if constexpr (Number<Type> || std::is_same_v<Type, std::string> || kIs<Type, std::vector>)
    return std::tie(record);
  else if constexpr (std::is_empty_v<Type>)
    return std::tuple();
  else
    return record.fields();
}

template <class T>
void put(protozero::pbf_writer& out, uint32_t tag, const T& value) {
  if constexpr (kIs<T, std::optional>) {
    if (value) put(out, tag, *value);
  } else if constexpr (kIs<T, std::vector>) {
    for (const auto& item : value) put(out, tag, item);
  } else if constexpr (Number<T>) {
    out.add_uint64(tag, static_cast<uint64_t>(value));
  } else if constexpr (std::is_same_v<T, std::string>) {
    out.add_bytes(tag, value);
  } else if constexpr (std::is_same_v<T, RelPath>) {
    out.add_bytes(tag, value.str());
  } else {
    out.add_bytes(tag, encode(value));
  }
}

template <class T>
Status get_record(protozero::pbf_reader in, T& record, size_t& items);

template <class T>
Status get(protozero::pbf_reader& in, T& value, size_t& items) {
  if constexpr (kIs<T, std::optional>) {
    value = typename T::value_type{};
    return get(in, *value, items);
  } else if constexpr (kIs<T, std::vector>) {
    if (++items > kMaxRecordItems) return Error{EPROTO, "a record has over 65536 items"};
    return get(in, value.emplace_back(), items);
  } else {
    using enum protozero::pbf_wire_type;
    if (in.wire_type() != (Number<T> ? varint : length_delimited))
      return Error{EPROTO, "a field has the wrong type"};
    if constexpr (Number<T>) {
      value = static_cast<T>(in.get_uint64());
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = in.get_bytes();
    } else if constexpr (std::is_same_v<T, RelPath>) {
      value = TRY(RelPath::parse(in.get_bytes()));
    } else {
      return get_record(in.get_message(), value, items);
    }
    return {};
  }
}

template <class T>
Status get_record(protozero::pbf_reader in, T& record, size_t& items) {
  while (in.next()) {
    const uint32_t wanted = in.tag();
    uint32_t tag = 0;
    Status status;
    std::apply(
        [&](auto&... field) { ((++tag == wanted && (status = get(in, field, items))), ...); },
        fields_of(record));
    if (!status) return status;
    if (wanted > tag) in.skip();
  }
  return {};
}

}  // namespace codec_detail

template <class T>
std::string encode(const T& record) {
  std::string bytes;
  protozero::pbf_writer out(bytes);
  uint32_t tag = 0;
  std::apply([&](const auto&... field) { (codec_detail::put(out, ++tag, field), ...); },
             codec_detail::fields_of(record));
  return bytes;
}

template <class T>
Result<T> decode(std::string_view bytes) {
  T record{};
  size_t items = 0;
  try {
    TRY(codec_detail::get_record({bytes.data(), bytes.size()}, record, items));
  } catch (const protozero::exception& error) {
    return Error{EPROTO, std::string("a record is malformed: ") + error.what()};
  }
  return record;
}

}  // namespace hermitfs
