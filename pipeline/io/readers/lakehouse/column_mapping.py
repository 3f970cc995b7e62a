"""Match the fields of a Delta table's schema with those that one of its Parquet files stores."""

from collections.abc import Sequence

import pyarrow as pa

_PHYSICAL_NAME_KEY = b"delta.columnMapping.physicalName"
_TABLE_ID_KEY = b"delta.columnMapping.id"
_FILE_ID_KEY = b"PARQUET:field_id"


def get_physical_name(field: pa.Field, mapping_mode: str) -> str:
    """Return the name of the table's `field` in its files and statistics."""
    return field.name if mapping_mode == "none" else field.metadata[_PHYSICAL_NAME_KEY].decode()


def find_stored_field(
    field: pa.Field, stored_fields: Sequence[pa.Field], mapping_mode: str
) -> pa.Field | None:
    """Return the one of `stored_fields` that holds the table's `field`; None if it is newer."""
    if mapping_mode == "id":
        fields_by_id = {
            (stored.metadata or {}).get(_FILE_ID_KEY): stored for stored in stored_fields
        }
        if fields_by_id.keys() == {None}:
            raise pa.ArrowInvalid("the table maps columns by id, but the file has no field ids")
        return fields_by_id.get(field.metadata[_TABLE_ID_KEY])
    name = get_physical_name(field, mapping_mode)
    return next((stored for stored in stored_fields if stored.name.lower() == name.lower()), None)


def map_field(field: pa.Field, stored: pa.Field, mapping_mode: str) -> pa.Field:
    """Return a field with the type of the table's `field`, and the names of `stored` throughout.

    A cast to it, which matches struct fields by name, gives the memory layout of `field`.
    """
    data_type, stored_type = field.type, stored.type
    if pa.types.is_struct(data_type) and pa.types.is_struct(stored_type):
        children = []
        for index, child in enumerate(data_type):
            stored_child = find_stored_field(child, list(stored_type), mapping_mode)
            absent_child = pa.field(f"\x1eabsent {index}", child.type)  # The cast makes it null.
            children.append(
                map_field(child, stored_child, mapping_mode) if stored_child else absent_child
            )
        data_type = pa.struct(children)
    elif pa.types.is_map(data_type) and pa.types.is_map(stored_type):
        key = map_field(data_type.key_field, stored_type.key_field, mapping_mode)
        item = map_field(data_type.item_field, stored_type.item_field, mapping_mode)
        data_type = pa.map_(key.type, item.type)
    elif pa.types.is_list(data_type) and stored_type.num_fields == 1:
        data_type = pa.list_(map_field(data_type.field(0), stored_type.field(0), mapping_mode).type)
    return pa.field(stored.name, data_type)
