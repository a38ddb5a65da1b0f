"""Opens, describes and verifies a checkpoint of any format, and builds its tree."""
