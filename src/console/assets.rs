//! The console's static files.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

pub const JAVASCRIPT: &str = "text/javascript; charset=utf-8";
pub const CSS: &str = "text/css; charset=utf-8";

/// Each file's path, content type and content.
const ASSETS: [(&str, &str, &str); 5] = [
    ("/console.css", CSS, include_str!("assets/console.css")),
    ("/console.js", JAVASCRIPT, include_str!("assets/console.js")),
    ("/patch.js", JAVASCRIPT, include_str!("assets/patch.js")),
    ("/search.js", JAVASCRIPT, include_str!("assets/search.js")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

pub fn router() -> Router {
    let mut router = Router::new();
    for (path, content_type, content) in ASSETS {
        router = router.route(path, get(([(CONTENT_TYPE, content_type)], content)));
    }
    router
}
