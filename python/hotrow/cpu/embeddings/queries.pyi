from hotrow.arrays import Array
from hotrow.spec import Groups, Query

def places_by_id(query: Query, groups: Groups, places: Array, background: bool) -> Array: ...
