"""Changes a library's global setting for one thread alone."""

import inspect
import threading
from contextvars import ContextVar
from typing import Any


class Override:
    """A context inside which `owner.name` is `value`, while other threads see what they did before.

    For as long as any thread is inside, this object stands in the attribute's place and answers
    each thread as it should.

    Args:
        owner: A class, or a module if the attribute is a function.
        name: The attribute.
        value: What it is inside the context.
    """

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._depth = ContextVar(f"depth of {name}", default=0)
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if (current := inspect.getattr_static(self._owner, self._name)) is not self:
                self._original, self._is_inherited = current, self._name not in vars(self._owner)
                setattr(self._owner, self._name, self)
            self._users += 1
        self._depth.set(self._depth.get() + 1)

    def __exit__(self, *exception: object) -> None:
        self._depth.set(self._depth.get() - 1)
        with self._lock:
            self._users -= 1
            # Another thread may have set the attribute meanwhile, and then its value stays.
            if not self._users and vars(self._owner).get(self._name) is self:
                if self._is_inherited:
                    delattr(self._owner, self._name)
                else:
                    setattr(self._owner, self._name, self._original)

    def __get__(self, instance: Any, owner: type) -> Any:
        attribute = self._value if self._depth.get() else self._original
        bind = getattr(attribute, "__get__", None)
        return bind(instance, owner) if bind else attribute

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._value if self._depth.get() else self._original)(*args, **kwargs)
