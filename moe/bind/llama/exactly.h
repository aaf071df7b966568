#pragma once

#include <typeinfo>

namespace moe {

// A downcast that refuses subclasses, which may have state of their own.
template <class Kind, class Base>
Kind* exactly(Base* object) {
    return typeid(*object) == typeid(Kind) ? static_cast<Kind*>(object) : nullptr;
}

}  // namespace moe
