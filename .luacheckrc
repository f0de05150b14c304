std = "lua54"
max_line_length = 100
files["tests"] = { std = "+busted" }
-- Declarations have no bodies, and an annotation cannot be wrapped.
files["lua/meta"] = { unused_args = false, ignore = { "241" }, max_comment_line_length = false }
