INDEX_NAME="index.h5"
open_sharded=None
