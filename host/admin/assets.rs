//! The status page's files. They say nothing of the pipeline, so they need no token.

use axum::Router;
use axum::http::header;
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 13] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/page/actions.js", SCRIPT, include_str!("page/actions.js")),
    ("/page/charts.js", SCRIPT, include_str!("page/charts.js")),
    ("/page/databases.js", SCRIPT, include_str!("page/databases.js")),
    ("/page/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/page/format.js", SCRIPT, include_str!("page/format.js")),
    ("/page/host.js", SCRIPT, include_str!("page/host.js")),
    ("/page/lists.js", SCRIPT, include_str!("page/lists.js")),
    ("/page/main.js", SCRIPT, include_str!("page/main.js")),
    ("/page/picture.js", SCRIPT, include_str!("page/picture.js")),
    ("/page/problems.js", SCRIPT, include_str!("page/problems.js")),
];

/// Nothing loads from elsewhere, no other site can frame the page, and no text can be parsed as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, media_type, text)| {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}
